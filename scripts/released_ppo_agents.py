"""The released PPO agents that released_ppo.toml lists, read from clones of their repositories."""

import hashlib
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).with_name("released_ppo.toml")
BOARD, WORK = Path("leaderboards", "released-ppo"), Path("results", "publish", "released-ppo")
UNITS = {"task": BOARD, "agent": BOARD / "own-units"}  # where each kind of run is kept
# The word for each task in the releases' file names, and the papers' eps. The v4 tasks are the nearest to their v2.
TASKS = {
    "Hopper": ("hopper", 0.075),
    "Walker2d": ("walker", 0.05),
    "HalfCheetah": ("halfcheetah", 0.15),
    "Ant": ("ant", 0.15),
}
ALWAYS = ("Hopper", "Walker2d")


class Released(NamedTuple):
    task: str
    name: str
    method: str
    source: str  # where the file is from, in words
    content: bytes
    published: list[float] | None

    @property
    def env(self) -> str:
        return f"{self.task}-v4"

    @property
    def env_args(self) -> dict[str, bool]:
        return {"use_contact_forces": True} if self.task == "Ant" else {}

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def run_folder(self, work: Path, units: str) -> Path:
        return work / units / self.env / f"{self.name}-{self.sha256[:8]}"


def read_agents(table: dict[str, Any], clones: Path) -> list[Released]:
    agents = []
    for task, (word, _) in TASKS.items():
        for name, entry in table["agents"].items():
            published, repository = entry.get("published", {}).get(task), entry["repository"]
            if published or task in entry.get("tasks", ALWAYS):
                origin, path = table["repositories"][repository], entry["file"].format(task=word)
                show = ["git", "-C", str(clones / repository), "show", f"{origin['commit']}:{path}"]
                if (shown := subprocess.run(show, capture_output=True, check=False)).returncode:
                    sys.exit(f"{clones / repository}: lacks {path} at {origin['commit']}; clone it, or fetch that")
                source = f"{origin['owner']}/{repository}@{origin['commit'][:12]}:{path}"
                agents.append(Released(task, name, entry.get("method", name), source, shown.stdout, published))
    return agents
