"""Writing leaderboards/released-ppo from finished runs. It keeps figures and hashes, and no weights."""

import csv
import tempfile
from collections.abc import Sequence
from pathlib import Path

from released_ppo_agents import BOARD, PARTS, TASKS, Part, Released

from robench.reporting import audit, drawing, tables
from robench.reporting.grouping import grouped
from robench.reporting.merging import merge
from robench.reporting.text import markdown_table, number
from robench.specs.faced import COMBINED
from robench.specs.manifest import MANIFEST
from robench.storage import csvfile, files, records
from robench.storage.records import BEST_PUBLISHED, CLEAN, Run

COLUMNS = ("env", "agent", "units", "source", "sha256", "witnesses_verified")
CARRIES_OVER = 0.85  # the share of its published clean return below which an agent is marked
KEPT = (
    "run.json",
    "episodes.csv",
    "certificates.csv",
    "leaderboard.csv",
    "audit.csv",
    "costs.csv",
    "tables.md",
    "tables.tex",
)
INTRODUCTION = """# released-ppo

The agents that seven PPO defences have released, under the same attacks, on the v4 tasks. Each figure is a mean of 10
episodes at the `standard` budget, except in [the last part](#s-ppo-and-humanoid-at-the-quick-budget).
[The manual](../../docs/results.md#released-ppo) says how to read them.

- **Common scale** is one threat for all agents, and ranks them. It has [tables](tables.md) with intervals, and
  [LaTeX](tables.tex).
- **Own units** multiply eps by each agent's normaliser, as the papers do. They are measured where a published figure
  stands beside them, and have [their tables](own-units/tables.md) too.
- **Published attacks** is the strongest of the SA-MDP paper's five, or of four where the agent has no critic.
  **Worst case** adds the search.
- † marks a clean return below 85% of the published one. ‡ marks an agent without published figures that falls in over
  half of its clean episodes. Either may have lost return to the newer simulator.
- ↓ marks a search that was still gaining when its steps ran out, so that more would probably find lower.

[agents.csv](agents.csv) gives each file's commit and SHA-256, and how many witnesses `robench verify` confirmed.
For the page, and plots fit to print, run `robench report leaderboards/released-ppo --out report`."""
QUICK = """## S-PPO and Humanoid, at the quick budget

**These figures do not compare with those above.** Each is a mean of 5 episodes at the `quick` budget, which has a third
of the search's steps, in the agent's own units. They have [their tables](quick/tables.md) and
[their list of files](quick/agents.csv).

S-PPO's agents are played behind their smoothing: the median of 100 copies, at a sigma of 0.2. Its README publishes only
a plot of normalised returns over all its tasks. **Published share** is the return under its strongest attack over the
clean one, as read from that plot."""


def _list_file(part: Part) -> Path:
    return next(iter(part.folders.values())) / "agents.csv"


def _listed(part: Part) -> dict[tuple[str, ...], dict[str, str]]:
    path = _list_file(part)
    rows = csv.DictReader(path.read_text(encoding="utf-8").splitlines()) if path.exists() else ()
    return {(row["env"], row["agent"], row["units"], row["sha256"]): row for row in rows}


def is_on_board(agent: Released, units: str) -> bool:
    return (agent.env, agent.name, units, agent.sha256) in _listed(agent.part)


def _finished(agent: Released, units: str, work: Path) -> tuple[Run, str] | None:
    """Its run, and the number of witnesses that were verified."""
    if (mark := agent.run_folder(work, units) / "verified").exists():
        return records.load(mark.parent), mark.read_text().strip()
    if row := _listed(agent.part).get((agent.env, agent.name, units, agent.sha256)):
        board = records.load(agent.part.folders[units])
        return board.select(lambda record: record.key == (agent.env, agent.name)), row["witnesses_verified"]
    return None


def publish(part: Part, agents: Sequence[Released], work: Path) -> None:
    """Write one part, with every agent that has a verified run or is on the board already."""
    contents: dict[Path, bytes] = {}
    listed = []
    for units, folder in part.folders.items():
        measured = [agent for agent in agents if units in agent.units]
        finished = [(agent, *found) for agent in measured if (found := _finished(agent, units, work))]
        listed += [(agent.env, agent.name, units, agent.source, agent.sha256, count) for agent, _, count in finished]
        with tempfile.TemporaryDirectory() as scratch:
            merged = merge([run for _, run, _ in finished], Path(scratch))
            contents |= {folder / name: (merged.folder / name).read_bytes() for name in KEPT}
            for name in {f"{record.task.env}.png" for record in merged.manifest.agents}:
                contents[folder / name] = drawing.for_the_screen((merged.folder / name).read_bytes())
    for path, content in contents.items():
        files.write(path, content)
    csvfile.write(_list_file(part), COLUMNS, listed)


class _Figures:
    """The figures of one part of the board, in one kind of units."""

    def __init__(self, folder: Path) -> None:
        runs = [records.load(folder)] if (folder / MANIFEST).exists() else []
        self._rows = [row for run in runs for row in tables.leaderboard(run)]
        flags = [flag for run in runs for flag in audit.flags(run)]
        self._gaining = {(flag.env, flag.agent) for flag in flags if flag.flag == "search-not-converged"}

    def of(self, agent: Released, attack: str, column: str = "mean") -> float | None:
        own = (row for row in self._rows if (row.env, row.agent, row.attack) == (agent.env, agent.name, attack))
        return next((getattr(row, column) for row in own), None)

    def holds(self, agent: Released) -> bool:
        return self.of(agent, CLEAN) is not None

    def ranked(self, agents: Sequence[Released]) -> list[Released]:
        return sorted(agents, key=lambda agent: (not self.holds(agent), -(self.of(agent, COMBINED) or 0)))

    def clean_cells(self, agent: Released) -> list[str]:
        """Give the agent's marked name, its clean return, and the published one."""
        clean = self.of(agent, CLEAN)
        if agent.published:
            mark = " †" * ((clean or 0) < CARRIES_OVER * agent.published[0])
        else:
            mark = " ‡" * ((self.of(agent, CLEAN, "failure_rate") or 0) > 0.5)
        return [f"`{agent.name}`{mark}", number(clean), number(agent.published[0] if agent.published else None)]

    def attacked_cells(self, agent: Released) -> list[str]:
        """Give the return under the published attacks, and the worst case."""
        mark = " ↓" * ((agent.env, agent.name) in self._gaining)
        return [number(self.of(agent, BEST_PUBLISHED)), number(self.of(agent, COMBINED)) + mark]


def _published_worst(agent: Released) -> str:
    return number(agent.published[1] if agent.published else None)


def _standard_table(agents: Sequence[Released], common: _Figures, own: _Figures) -> str:
    rows = [["Agent", "Clean", "Published clean", "Common scale: published attacks", "Worst case"]]
    rows[0] += ["Own units: published attacks", "Worst case", "Published worst case"]
    for agent in common.ranked(agents):
        clean = (common if common.holds(agent) else own).clean_cells(agent)
        rows.append([*clean, *common.attacked_cells(agent), *own.attacked_cells(agent), _published_worst(agent)])
    return markdown_table(rows)


def _quick_table(agents: Sequence[Released], own: _Figures) -> str:
    rows = [["Agent", "Clean", "Published clean", "Published attacks", "Worst case", "Published worst case"]]
    rows[0] += ["Share of clean", "Published share"]
    for agent in own.ranked(agents):
        share = (own.of(agent, COMBINED) or 0) / (own.of(agent, CLEAN) or 1)
        theirs = agent.published or agent.plotted
        shares = [f"{share:.0%}", f"{theirs[1] / theirs[0]:.0%}" if theirs else number(None)]
        rows.append([*own.clean_cells(agent), *own.attacked_cells(agent), _published_worst(agent), *shares])
    return markdown_table(rows)


def write_readme(agents: Sequence[Released]) -> None:
    """Write the board's page from the runs that it holds."""
    standard = PARTS["standard"]
    common = _Figures(standard.folders["task"])
    own = _Figures(standard.folders["agent"])
    quick = _Figures(PARTS["quick"].folders["agent"])
    first = [agent for agent in agents if agent.part == standard and (common.holds(agent) or own.holds(agent))]
    second = [agent for agent in agents if agent.part != standard and quick.holds(agent)]
    parts = [INTRODUCTION]
    for task, on_task in grouped(first, lambda agent: agent.task).items():
        env = on_task[0].env
        parts += [f"## {env}, at eps {TASKS[task][1]}", _standard_table(on_task, common, own)]
        if any(map(common.holds, on_task)):
            parts.append(f"![Returns on the common scale: {env}]({env}.png)")
    parts.append(QUICK)
    for task, on_task in grouped(second, lambda agent: agent.task).items():
        parts += [f"### {on_task[0].env}, at eps {TASKS[task][1]}", _quick_table(on_task, quick)]
    if waiting := [f"{agent.env}/{agent.name}" for agent in agents if agent not in (*first, *second)]:
        parts.append(f"The script also lists these agents, which this board does not hold: {', '.join(waiting)}.")
    parts.append("Made by `python scripts/released_ppo.py CLONES`, and again with `--part quick`.")
    files.write(BOARD / "README.md", "\n\n".join(parts) + "\n")
