"""The agents released with the SA-MDP paper, for the scripts that measure robench on them."""

from pathlib import Path

import robench

FAMILIES = {
    "vanilla": ("vanilla-ddpg", "vanilla"),
    "convex": ("sa-ddpg-convex", "robust"),
    "sgld": ("sa-ddpg-sgld", "robust_sgld"),
}


def checkpoint(release: Path, env: str, family: str) -> Path:
    """`release` is the folder of the paper's code, with `config/` and `models/`."""
    return release / "models" / FAMILIES[family][0] / f"ddpg_{env}-v2" / "model_best.model"


def imported(release: Path, env: str, family: str, out: Path) -> Path:
    """The agent's folder under `out`, on the v4 task."""
    robench.import_agent(
        checkpoint(release, env, family),
        env=f"{env}-v4",
        env_args={"use_contact_forces": True} if env == "Ant" else {},
        config=release / "config" / f"{env}_{FAMILIES[family][1]}.json",
        out=(folder := out / "agents" / env / family),
    )
    return folder
