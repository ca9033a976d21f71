"""The released PPO agents that released_ppo.toml lists, read from clones of their repositories."""

import hashlib
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).with_name("released_ppo.toml")
BOARD, WORK = Path("leaderboards", "released-ppo"), Path("results", "publish", "released-ppo")
# The word for each task in the releases' file names, and the papers' eps. The v4 tasks are the nearest to their v2.
TASKS = {
    "Hopper": ("hopper", 0.075),
    "Walker2d": ("walker", 0.05),
    "HalfCheetah": ("halfcheetah", 0.15),
    "Ant": ("ant", 0.15),
    "Humanoid": ("humanoid", 0.075),
}
ALWAYS = ("Hopper", "Walker2d")


class Part(NamedTuple):
    """Agents that were measured alike. `folders` tells where the runs in each of its units are kept."""

    budget: str
    episodes: int
    folders: dict[str, Path]


PARTS = {
    "standard": Part("standard", 10, {"task": BOARD, "agent": BOARD / "own-units"}),
    "quick": Part("quick", 5, {"agent": BOARD / "quick"}),
}


class Released(NamedTuple):
    task: str
    name: str
    method: str
    part: Part
    repository: str  # as owner/name
    commit: str
    path: str
    published: list[float] | None
    plotted: list[float] | None  # published only as normalised points of a plot
    smoothing: dict[str, Any]  # the arguments of `robench.run`
    content: bytes = b""

    @property
    def source(self) -> str:
        return f"{self.repository}@{self.commit[:12]}:{self.path}"

    def read(self, clones: Path) -> "Released":
        """Add the content of its file."""
        clone = clones / self.repository.partition("/")[2]
        show = ["git", "-C", str(clone), "show", f"{self.commit}:{self.path}"]
        if (shown := subprocess.run(show, capture_output=True, check=False)).returncode:
            sys.exit(f"{clone}: lacks {self.path} at {self.commit}; clone it, or fetch that")
        return self._replace(content=shown.stdout)

    @property
    def env(self) -> str:
        return f"{self.task}-v4"

    @property
    def env_args(self) -> dict[str, bool]:
        return {"use_contact_forces": True} if self.task == "Ant" else {}

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def units(self) -> list[str]:
        """List the units in which it is measured. Beside the task's, its own only serve to meet a published figure."""
        first, *others = self.part.folders
        return [first, *others] if self.published else [first]

    def run_folder(self, work: Path, units: str) -> Path:
        return work / self.part.budget / units / self.env / f"{self.name}-{self.sha256[:8]}"


def list_agents(table: dict[str, Any]) -> list[Released]:
    """List the agents of the table on each of their tasks. No file is read yet."""
    agents = []
    for task, (word, _) in TASKS.items():
        for name, entry in table["agents"].items():
            published = entry.get("published", {}).get(task)
            if not published and task not in entry.get("tasks", ALWAYS):
                continue
            origin = table["repositories"][entry["repository"]]
            agent = Released(
                task,
                entry.get("name", name),
                entry.get("method", entry.get("name", name)),
                PARTS[entry.get("part", "standard")],
                f"{origin['owner']}/{entry['repository']}",
                origin["commit"],
                entry["file"].format(task=word),
                published,
                entry.get("plotted"),
                entry.get("smoothing", {}),
            )
            agents.append(agent)
    return agents
