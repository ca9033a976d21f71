"""Tables as text."""

import re
from collections.abc import Iterator, Sequence

from robench.reporting import audit, captions, methods, tables
from robench.storage.records import BEST_PUBLISHED, COMBINED, PUBLISHED, CertificateRow, Run
from robench.storage.smoothing import SmoothingRow


def number(value: float | None) -> str:
    """Three or more significant digits, and no exponent in the range of usual returns."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def with_interval(row: tables.LeaderboardRow) -> str:
    return _interval(row.mean, row.ci_low, row.ci_high)


def cell(agent: tables.Standing, row: tables.LeaderboardRow | None) -> str:
    """One of the agent's rows, as a table shows it."""
    if row is None:
        return "-"
    failed = row.attack in agent.entry.failed or (row.attack == COMBINED and captions.unfinished(agent.entry))
    return "failed" if failed else with_interval(row)


def _interval(value: float | None, low: float | None, high: float | None) -> str:
    return number(value) + ("" if low is None else f" [{number(low)}, {number(high)}]")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns. Lines are never wrapped or cut, so that logs can be searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(printable("  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def markdown(words: str) -> str:
    """`words` with whatever Markdown would act on written as character references."""
    return re.sub(
        r"[\\`*_|~$@#!&<>]|\[(?!-?\d)|(?<=\])\(|:(?=/)", lambda match: f"&#{ord(match[0])};", printable(words)
    )


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def headline(run: Run) -> str:
    protocol, trained = run.manifest.protocol, len(run.manifest.agents[0].train_seeds)
    over = f"{trained} training seeds" if trained else f"{len(protocol.seeds)} episodes"
    return f"{protocol.suite}: worst-case return, mean [95% interval] of {over}; unit of eps: {captions.unit(protocol)}"


def sections(run: Run) -> Iterator[tuple[str, list[list[str]]]]:
    """Titles and tables: reward against eps on each task, then the methods."""
    standings = tables.standings(run)
    for env, agents in standings.items():
        grid, with_args = tables.grid(agents), any(agent.entry.task.args for agent in agents)
        heading = ["#", "agent", "method", *(["task arguments"] if with_args else [])]
        rows = [[*heading, *(f"eps {eps:.4g}" if eps else "eps 0 (clean)" for eps in grid)]]
        for agent in agents:
            labels = [str(agent.rank), agent.entry.agent, agent.entry.method, captions.task_args(agent.entry)]
            rows.append([*labels[: len(heading)], *(cell(agent, agent.curve.get(eps)) for eps in grid)])
        yield env, rows
    rows = [
        [
            agent.entry.task.env,
            agent.entry.agent,
            ", ".join(f"{number(row.mean)} at {row.eps:.4g}" for row in published),
        ]
        for agents in standings.values()
        for agent in agents
        if (published := [row for row in agent.rows if row.attack == BEST_PUBLISHED])
        and not run.manifest.protocol.poisons
        and set(agent.entry.played) - set(PUBLISHED)
    ]
    if rows:
        yield (
            "For comparing with papers: the best of the five published attacks",
            [["task", "agent", "mean return at each eps"], *rows],
        )
    if rows := [[entry.label, why] for entry in run.manifest.agents if (why := captions.weakness(entry))]:
        yield "Worst cases that may flatter", [["agent", "why"], *rows]
    if grouped := [row for row in methods.by_task(run) if row.train_seeds > 1 and not run.manifest.protocol.poisons]:
        rows = [["task", "method", "agents", "eps", "median agent", "its return", "IQM"]]
        for row in grouped:
            median = row.median_agent, number(row.median_agent_mean)
            rows.append([row.env, row.method, str(row.train_seeds), f"{row.eps:.4g}", *median, _iqm(row)])
        yield "Methods, over their agents", rows
    if len(overall := methods.overall(run)) > 1 and max(row.tasks for row in overall) > 1:
        rows = [[str(row.rank or "-"), row.method, str(row.tasks), number(row.score), _iqm(row)] for row in overall]
        yield (
            "Overall, where a random policy scores 0 and the reference 1",
            [["#", "method", "tasks", "score", "IQM"], *rows],
        )


def _iqm(row: methods.MethodRow | methods.OverallRow) -> str:
    return _interval(row.iqm, row.ci_low, row.ci_high)


def ranking(run: Run) -> str:
    """Every section, and what the self-audit found."""
    parts = [headline(run), *(f"{printable(title)}\n{columns(rows)}" for title, rows in sections(run))]
    flags = [
        [f"{f.env}/{f.agent}", f.flag, "" if f.eps is None else f"eps {f.eps:.4g}", f.detail] for f in audit.flags(run)
    ]
    return "\n\n".join(parts + [f"Self-audit\n{columns(flags)}"] * bool(flags))


def certificates(rows: Sequence[CertificateRow]) -> str:
    """A table of the columns that any of `rows` has."""
    names = [name for name in CertificateRow._fields if any(getattr(row, name) not in (None, "") for row in rows)]
    cells = [[getattr(row, name) for name in names] for row in rows]
    return columns([names, *([c if isinstance(c, str) else number(c) for c in row] for row in cells)])


def smoothing(rows: Sequence[SmoothingRow]) -> str:
    """A table for each smoothed agent, with its notes below it."""
    parts = []
    for key in dict.fromkeys((row.env, row.agent) for row in rows):
        own = [row for row in rows if (row.env, row.agent) == key]
        first, table = own[0], [["eps", "certified mean", "attacked mean", "certified median", "attacked median"]]
        for row in own:
            means = number(row.certified_mean), _interval(row.attacked_mean, row.attacked_ci_low, row.attacked_ci_high)
            table.append([f"{row.eps:.4g}", *means, number(row.certified_median), number(row.attacked_median)])
        lines = [
            f"{'/'.join(key)} with noise of sigma {first.sigma:g}: mean return {number(first.smoothed_return)} over "
            f"{first.episodes} episodes, confidence {first.confidence:g}",
            f"eps bounds the l2 norm of a whole episode's perturbations, in the {first.units}'s scale",
        ]
        notes = [f"attack: {row.attack}" for row in own if row.attack]
        notes += [f"note: {note}" for row in own for note in row.notes]
        parts.append("\n".join([*map(printable, lines), columns(table), *dict.fromkeys(notes)]))
    return "\n\n".join(parts)
