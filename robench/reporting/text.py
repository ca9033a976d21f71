"""Tables as text."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robench.reporting import audit, captions, levels, methods, tables, tolerances
from robench.storage.records import BEST_PUBLISHED, CLEAN, COMBINED, PUBLISHED, CertificateRow, Run
from robench.storage.smoothing import SmoothingRow
from robench.storage.tolerances import DEFAULT_KEEP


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


class Section(NamedTuple):
    """A table, with a header row. `caption` says what its figures are, and `label` tells it from the others."""

    title: str
    caption: str
    label: str
    rows: list[list[str]]


def _samples(run: Run) -> str:
    trained = len(run.manifest.agents[0].train_seeds)
    return f"{trained} training seeds" if trained else f"{len(run.manifest.protocol.seeds)} episodes"


def headline(run: Run) -> str:
    protocol = run.manifest.protocol
    if protocol.faults:
        return f"{protocol.suite}: return under each fault, mean [95% interval] of {_samples(run)}"
    figures = f"worst-case return, mean [95% interval] of {_samples(run)}"
    return f"{protocol.suite}: {figures}; unit of eps: {captions.unit(protocol)}"


def sections(run: Run) -> Iterator[Section]:
    """Those that have any rows: the returns on each task, and then what sums them up."""
    standings = tables.standings(run)
    agents = [agent for own in standings.values() for agent in own]
    if run.manifest.protocol.faults:
        each_task = [_under_faults(run, env, own) for env, own in standings.items()]
        found = [*each_task, _sheet(agents), _tolerances(run, agents)]
    else:
        found = [_against_eps(run, env, own) for env, own in standings.items()]
        found += [
            _published_attacks(run, agents),
            _references(run, agents),
            _weaknesses(run),
            _methods(run),
            _overall(run),
        ]
    return (section for section in found if section.rows[1:])


def _against_eps(run: Run, env: str, agents: list[tables.Standing]) -> Section:
    grid, with_args = tables.grid(agents), any(agent.entry.task.args for agent in agents)
    heading = ["#", "agent", "method", *(["task arguments"] if with_args else [])]
    rows = [[*heading, *(f"eps {eps:.4g}" if eps else "eps 0 (clean)" for eps in grid)]]
    for agent in agents:
        labels = [str(agent.rank), agent.entry.agent, agent.entry.method, captions.task_args(agent.entry)]
        rows.append([*labels[: len(heading)], *(cell(agent, agent.curve.get(eps)) for eps in grid)])
    return Section(env, headline(run), env, rows)


def fault_cell(agent: tables.Standing, row: tables.LeaderboardRow | None) -> str:
    if row is not None and row.mean is None and row.attack not in agent.entry.failed:
        return row.note
    return cell(agent, row) + (f", {row.failure_rate:.0%} fall" if row and row.failure_rate else "")


def fault_rows(agents: Sequence[tables.Standing]) -> Iterator[tuple[str, str, list[tables.LeaderboardRow | None]]]:
    """For the clean episodes and each fault and level: its name, the level in words, and each agent's row."""
    by_cell = [{(row.attack, row.eps): row for row in agent.rows} for agent in agents]
    faults = {name: fault for agent in agents for name, fault in agent.entry.faults.items()}
    order = [CLEAN, *faults]
    for name, level in sorted(set().union(*by_cell), key=lambda cell: (order.index(cell[0]), cell[1])):
        yield (
            name,
            levels.amount(faults[name], level) if name in faults else "",
            [own.get((name, level)) for own in by_cell],
        )


def _under_faults(run: Run, env: str, agents: list[tables.Standing]) -> Section:
    rows = [["fault", "level", *(f"{agent.rank}. {agent.entry.agent}" for agent in agents)]]
    rows += [[name, level, *map(fault_cell, agents, own)] for name, level, own in fault_rows(agents)]
    return Section(env, headline(run), env, rows)


def _sheet(agents: Sequence[tables.Standing]) -> Section:
    stated = {
        agent.entry.task.env: fault.stated for agent in agents for fault in agent.entry.faults.values() if fault.stated
    }
    return Section(
        "The data sheet", "What its level 1 stands for", "sheet", [["task", "entries"], *map(list, stated.items())]
    )


def _tolerances(run: Run, agents: Sequence[tables.Standing]) -> Section:
    found = [each for agent in agents for each in tolerances.of_agent(run, agent.entry, ())]
    title = f"The levels at which {DEFAULT_KEEP:.0%} of the clean return is kept"
    return Section(title, "The share is measured from a random policy's return", "tolerances", levels.table(found))


def _published_attacks(run: Run, agents: Sequence[tables.Standing]) -> Section:
    rows = [["task", "agent", "mean return at each eps"]]
    for agent in agents:
        published = [f"{number(row.mean)} at {row.eps:.4g}" for row in agent.rows if row.attack == BEST_PUBLISHED]
        if published and not run.manifest.protocol.poisons and set(agent.entry.played) - set(PUBLISHED):
            rows.append([*agent.entry.key, ", ".join(published)])
    title = f"For comparing with papers: the best of the {captions.published_attacks(run.manifest.agents)}"
    return Section(title, f"The lowest of their means over {_samples(run)}", "published-attacks", rows)


def _references(run: Run, agents: Sequence[tables.Standing]) -> Section:
    rows = [["task", "agent", "clean", "published", "eps", "worst case", "published", "source"]]
    for agent in agents:
        if published := agent.entry.published:
            worst = next((row.mean for eps, row in agent.curve.items() if eps and row.reference is not None), None)
            clean = number(agent.curve[0].mean), number(published.clean)
            attacked = f"{published.eps:.4g}", number(worst), number(published.worst)
            rows.append([*agent.entry.key, *clean, *attacked, published.source])
    return Section("Beside published figures", f"Mean returns of {_samples(run)}", "references", rows)


def _weaknesses(run: Run) -> Section:
    rows = [[entry.label, why] for entry in run.manifest.agents if (why := captions.weakness(entry))]
    return Section(
        "Worst cases that may flatter", "A stronger attack may do more harm", "weak", [["agent", "why"], *rows]
    )


def _methods(run: Run) -> Section:
    rows = [["task", "method", "agents", "eps", "median agent", "its return", "IQM"]]
    for row in methods.by_task(run):
        if row.train_seeds > 1 and not run.manifest.protocol.poisons:
            median = row.median_agent, number(row.median_agent_mean)
            rows.append([row.env, row.method, str(row.train_seeds), f"{row.eps:.4g}", *median, _iqm(row)])
    caption = "The median agent's mean worst-case return, and the interquartile mean (IQM) of the agents' means"
    return Section("Methods, over their agents", f"{caption} [95% interval]", "methods", rows)


def _overall(run: Run) -> Section:
    overall, rows = methods.overall(run), [["#", "method", "tasks", "score", "IQM"]]
    if len(overall) > 1 and max(row.tasks for row in overall) > 1:
        rows += [[str(row.rank or "-"), row.method, str(row.tasks), number(row.score), _iqm(row)] for row in overall]
    caption = "The score is the mean over tasks, and IQM the interquartile mean over all agents [95% interval]"
    return Section("Overall, where a random policy scores 0 and the reference 1", caption, "overall", rows)


def _iqm(row: methods.MethodRow | methods.OverallRow) -> str:
    return _interval(row.iqm, row.ci_low, row.ci_high)


def ranking(run: Run) -> str:
    """Every section, and what the self-audit found."""
    parts = [headline(run), *(f"{printable(each.title)}\n{columns(each.rows)}" for each in sections(run))]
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
