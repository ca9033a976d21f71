"""Writing leaderboards/released-ppo from finished runs. It keeps figures and hashes, and no weights."""

import csv
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from released_ppo_agents import BOARD, TASKS, UNITS, Released

from robench.reporting import audit, plots, tables
from robench.reporting.merging import merge
from robench.reporting.text import markdown_table, number
from robench.specs.faced import COMBINED
from robench.storage import csvfile, files, records
from robench.storage.records import BEST_PUBLISHED, CLEAN, Run

Gaining = set[tuple[str, str, str]]  # the task, agent and units of each search that had not converged

AGENTS = BOARD / "agents.csv"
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

The agents that six PPO defences have released, all under the same attacks. Each figure is a mean of 20 episodes, on the
v4 tasks. [The method](../../docs/released-ppo.md) says how to read them, and how to add your own defence.

- **Common scale** is one threat for all agents, and ranks them. It has [tables](tables.md) with intervals, and
  [LaTeX](tables.tex).
- **Own units** multiply eps by each agent's normaliser, as the papers do, so those figures stand beside the published
  ones. They have [their tables](own-units/tables.md) too.
- **Published attacks** is the strongest of the SA-MDP paper's five, or of four where the agent has no critic.
  **Worst case** adds the search.
- † marks a clean return below 85% of the published one. ‡ marks an agent without published figures that falls in over
  half of its clean episodes. Either may have lost return to the newer simulator.
- ↓ marks a search that was still gaining when its steps ran out, so that more would probably find lower.

[agents.csv](agents.csv) gives each file's commit and SHA-256, and how many witnesses `robench verify` confirmed.
For the page, and plots fit to print, run `robench report leaderboards/released-ppo --out report`."""


def _listed() -> dict[tuple[str, ...], dict[str, str]]:
    rows = csv.DictReader(AGENTS.read_text(encoding="utf-8").splitlines()) if AGENTS.exists() else ()
    return {(row["env"], row["agent"], row["units"], row["sha256"]): row for row in rows}


def is_on_board(agent: Released, units: str) -> bool:
    return (agent.env, agent.name, units, agent.sha256) in _listed()


def _finished(agent: Released, units: str, work: Path) -> tuple[Run, str] | None:
    """Its run, and the number of witnesses that were verified."""
    if (mark := agent.run_folder(work, units) / "verified").exists():
        return records.load(mark.parent), mark.read_text().strip()
    if row := _listed().get((agent.env, agent.name, units, agent.sha256)):
        board = records.load(UNITS[units])
        return board.select(lambda record: record.key == (agent.env, agent.name)), row["witnesses_verified"]
    return None


def _table(agents: Sequence[Released], boards: dict[str, pd.DataFrame], gaining: Gaining) -> str:
    def figure(agent: Released, units: str, attack: str, column: str = "mean") -> float | None:
        board = boards[units]
        own = board[(board.env == agent.env) & (board.agent == agent.name) & (board.attack == attack)]
        return float(own[column].iloc[0]) if len(own) else None

    def clean(agent: Released, column: str = "mean") -> float | None:
        return next((found for units in UNITS if (found := figure(agent, units, CLEAN, column)) is not None), None)

    rows = [["Agent", "Clean", "Published clean", "Common scale: published attacks", "Worst case"]]
    rows[0] += ["Own units: published attacks", "Worst case", "Published worst case"]
    worst = {agent.name: figure(agent, "task", COMBINED) for agent in agents}
    for agent in sorted(agents, key=lambda agent: (worst[agent.name] is None, -(worst[agent.name] or 0))):
        published: Sequence[float | None] = agent.published or (None, None)
        if agent.published:
            mark = " †" * ((clean(agent) or 0) < CARRIES_OVER * agent.published[0])
        else:
            mark = " ‡" * ((clean(agent, "failure_rate") or 0) > 0.5)
        row = [f"`{agent.name}`{mark}", number(clean(agent)), number(published[0])]
        for units in UNITS:
            strongest, lowest = (number(figure(agent, units, attack)) for attack in (BEST_PUBLISHED, COMBINED))
            row += [strongest, lowest + " ↓" * ((agent.env, agent.name, units) in gaining)]
        rows.append([*row, number(published[1])])
    return markdown_table(rows)


def _readme(
    agents: Sequence[Released], measured: set[tuple[str, str]], boards: dict[str, pd.DataFrame], gaining: Gaining
) -> str:
    parts = [INTRODUCTION]
    for task, (_, eps) in TASKS.items():
        if own := [agent for agent in agents if agent.task == task and (agent.env, agent.name) in measured]:
            parts += [f"## {own[0].env}, at eps {eps}", _table(own, boards, gaining)]
            if own[0].env in set(boards["task"].env):
                parts.append(f"![Returns on the common scale: {own[0].env}]({own[0].env}.png)")
    if waiting := [f"{agent.env}/{agent.name}" for agent in agents if (agent.env, agent.name) not in measured]:
        parts.append(f"The script also lists these agents, which this board does not hold: {', '.join(waiting)}.")
    return "\n\n".join([*parts, "Made by `python scripts/released_ppo.py CLONES`."]) + "\n"


def publish(agents: Sequence[Released], work: Path) -> None:
    """With every agent that has a verified run, or is on the board already."""
    contents, listed, boards, gaining = dict[Path, bytes](), [], {}, Gaining()
    for units, folder in UNITS.items():
        finished = [(agent, *found) for agent in agents if (found := _finished(agent, units, work))]
        listed += [(agent.env, agent.name, units, agent.source, agent.sha256, count) for agent, _, count in finished]
        with tempfile.TemporaryDirectory() as scratch:
            merged = merge([run for _, run, _ in finished], Path(scratch))
            contents |= {folder / name: (merged.folder / name).read_bytes() for name in KEPT}
            for name in {f"{record.task.env}.png" for record in merged.manifest.agents}:
                contents[folder / name] = plots.for_the_screen((merged.folder / name).read_bytes())
        boards[units] = pd.DataFrame(tables.leaderboard(merged))
        gaining |= {
            (flag.env, flag.agent, units) for flag in audit.flags(merged) if flag.flag == "search-not-converged"
        }
    shutil.rmtree(BOARD, ignore_errors=True)
    for path, content in contents.items():
        files.write(path, content)
    csvfile.write(AGENTS, COLUMNS, listed)
    files.write(BOARD / "README.md", _readme(agents, {row[:2] for row in listed}, boards, gaining))
