"""Tables as text."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from robench.reporting import audit, breaking, captions, comparisons, details, levels, methods, tables, tolerances
from robench.reporting.grouping import grouped
from robench.reporting.rows import LeaderboardRow
from robench.specs.faced import COMBINED, FacedThreat
from robench.storage.records import BEST_PUBLISHED, CLEAN, PUBLISHED, Cell, CertificateRow, Run
from robench.storage.smoothing import SmoothingRow
from robench.storage.tolerances import DEFAULT_KEEP

BREAKING = "The breaking eps is where the worst case falls below half of the clean return, or a cost grows by half."


def number(value: float | None) -> str:
    """Three or more significant digits, and no exponent in the range of usual returns."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def cell(agent: tables.Standing, row: LeaderboardRow | None) -> str:
    """Show one of the agent's rows: its mean with the interval, and how often it succeeds if the task reports that."""
    if row is None:
        return "-"
    if agent.has_failed(row.attack):
        return "failed"
    success = "" if row.success_rate is None else f", {captions.percent(row.success_rate)} succeed"
    return _interval(row.mean, row.ci_low, row.ci_high) + success


def full_cell(agent: tables.Standing, row: LeaderboardRow | None) -> str:
    """Show a row as `cell` does, and also how often the agent fails, or why the row is empty."""
    if row is not None and row.mean is None and not agent.has_failed(row.attack):
        return row.note
    if row is None or not row.failure_rate or row.success_rate is not None:
        return cell(agent, row)
    return f"{cell(agent, row)}, {captions.percent(row.failure_rate)} {'fall' if agent.only_falls else 'fail'}"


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
    for_papers: bool = True  # False for one that may be longer than a page


def sections(run: Run) -> Iterator[Section]:
    """Yield those that have any rows: the returns on each task, and then what sums them up.

    A worst case over several adversaries has a table of its own. A task's other threats share one.
    """
    standings = tables.standings(run)
    found = []
    for env, own in standings.items():
        threats = tables.threats_of(own)
        found += [_against_eps(run, env, own, threat) for threat in threats if threat.combined]
        found += [_brackets(run, env, own, threat) for threat in threats if threat.combined]
        found.append(_side_by_side(run, env, own))
    agents = [agent for own in standings.values() for agent in own]
    found += [_sheet(agents), _tolerances(run, agents), _published_attacks(run, agents), _references(run, agents)]
    found += [_weaknesses(run), _methods(run), differences(run), _overall(run)]
    return (section for section in found if section.rows[1:])


def _against_eps(run: Run, env: str, agents: list[tables.Standing], threat: FacedThreat) -> Section:
    heading = ["#", "agent", "method"]
    if any(agent.entry.task.args for agent in agents):
        heading.append("task arguments")
    rows = [[*heading, "eps 0 (clean)", *(captions.level_name(threat, eps) for eps in threat.levels)]]
    breaks = [breaking.breaking_of(run, agent.entry) for agent in agents]
    for agent in agents:
        name = captions.with_release(agent.entry.agent, agent.entry)
        labels = [number(agent.rank), name, agent.entry.method, captions.task_args(agent.entry)]
        curve = agent.curve(threat.name)
        rows.append([*labels[: len(heading)], *(cell(agent, curve.get(eps)) for eps in (0, *threat.levels))])
    if any(breaks):
        rows = [[*row, words] for row, words in zip(rows, ["breaking eps", *map(breaking_eps, breaks)], strict=True)]
    return Section(env, captions.headline(run), env, rows)


def breaking_eps(found: breaking.Breaking | None) -> str:
    """Show it as "0.021 to 0.03", or as "above 0.6" where no eps broke the agent."""
    if found is None:
        return "-"
    return f"above {found.held:.4g}" if found.broken is None else f"{found.held:.4g} to {found.broken:.4g}"


def reading(run: Run) -> list[str]:
    """Say how to read the tables."""
    return [BREAKING] * bool(breaking.rows(run)) + captions.reading(run)


def bracket(run: Run, agent: tables.Standing, eps: float) -> str:
    """Say where the true worst case lies, from the certified return and the attacked one. Empty without both."""
    attacked = agent.rows.get((COMBINED, eps))
    means = details.certified_return(run, agent.entry, eps)
    if attacked is None or attacked.mean is None or means is None or means.certified is None:
        return ""
    if math.isclose(means.certified, attacked.mean, rel_tol=1e-6, abs_tol=1e-9):
        return f"exactly {number(attacked.mean)}"
    if number(means.certified) == number(attacked.mean):
        return f"between {means.certified:.7g} and {attacked.mean:.7g}"
    return f"between {number(means.certified)} and {number(attacked.mean)}"


def _brackets(run: Run, env: str, agents: list[tables.Standing], threat: FacedThreat) -> Section:
    rows = [["agent", *(captions.level_name(threat, eps) for eps in threat.levels)]]
    for agent in agents:
        cells = [bracket(run, agent, eps) for eps in threat.levels]
        if any(cells):
            rows.append([agent.entry.agent, *(words or "-" for words in cells)])
    caption = f"From the certified return up to the attacked one, as means of these {captions.samples(run)}"
    return Section(f"{env}: the true worst case", caption, f"{env}-bracket", rows)


def shared_table(agents: Sequence[tables.Standing]) -> dict[Cell, str]:
    """List the cells of the table that a task's threats share, the clean one first, each with its level in words."""
    cells: dict[Cell, str] = {}
    for threat in tables.threats_of(agents):
        if not threat.combined:
            asked = {level for agent in agents for name, level in agent.rows if name == threat.name}
            cells |= {
                (threat.name, level): levels.amount(threat.about, level) for level in threat.about.mildest_first(asked)
            }
    return {(CLEAN, 0.0): ""} | cells if cells else {}


def _side_by_side(run: Run, env: str, agents: list[tables.Standing]) -> Section:
    names = [f"{number(agent.rank)}. {captions.agent_name(agent.entry)}" for agent in agents]
    rows = [["fault", "level", *names]]
    for (name, level), words in shared_table(agents).items():
        rows.append([name, words, *(full_cell(agent, agent.rows.get((name, level))) for agent in agents)])
    return Section(env, captions.headline(run), env, rows, for_papers=False)


def _sheet(agents: Sequence[tables.Standing]) -> Section:
    faced = [(agent.entry.task.env, threat.about) for agent in agents for threat in agent.threats]
    stated = {env: about.stated for env, about in faced if about.stated}
    rows = [["task", "entries"], *map(list, stated.items())]
    return Section("The data sheet", "What its level 1 stands for", "sheet", rows, for_papers=False)


def _tolerances(run: Run, agents: Sequence[tables.Standing]) -> Section:
    """Sum up the tables that threats share."""
    summed_up = [agent.entry for agent in agents if shared_table([agent])]
    found = [each for entry in summed_up for each in tolerances.of_agent(run, entry, ())]
    title = f"The levels at which {DEFAULT_KEEP:.0%} of the clean return is kept"
    caption = "A cost may grow by the rest. Bounds on the crash rate have 95% confidence"
    return Section(title, caption, "tolerances", levels.table(found), for_papers=False)


def _published_attacks(run: Run, agents: Sequence[tables.Standing]) -> Section:
    """List the agents that met stronger attacks too. Each row names its attacks, unless all rows have the same."""
    rows = [["task", "agent", "mean return at each eps", "attacks"]]
    listed = []
    for agent in agents:
        means = [f"{number(row.mean)} at {eps:.4g}" for eps, row in agent.curve(BEST_PUBLISHED).items() if eps]
        if means and set(agent.entry.played) - set(PUBLISHED):
            listed.append(agent.entry)
            rows.append([*agent.entry.key, ", ".join(means), ", ".join(captions.published_played(agent.entry))])
    if len({row[-1] for row in rows[1:]}) == 1:
        rows = [row[:-1] for row in rows]
    title = f"For comparing with papers: the best of the {captions.published_attacks(listed or run.manifest.agents)}"
    return Section(title, f"The lowest of their means over {captions.samples(run)}", "published-attacks", rows)


def references(agents: Sequence[tables.Standing]) -> Iterator[tuple[tables.Standing, list[float | None], str]]:
    """Yield each agent that has published figures: its clean return, theirs, eps, its worst case, theirs, a source."""
    for agent in agents:
        if published := agent.entry.published:
            curve = agent.curve(COMBINED)
            worst = next((row.mean for eps, row in curve.items() if eps and row.reference is not None), None)
            yield agent, [agent.clean.mean, published.clean, published.eps, worst, published.worst], published.source


def _references(run: Run, agents: Sequence[tables.Standing]) -> Section:
    rows = [["task", "agent", "clean", "published", "eps", "worst case", "published", "source"]]
    rows += [[*agent.entry.key, *map(number, figures), source] for agent, figures, source in references(agents)]
    return Section("Beside published figures", f"Mean returns of {captions.samples(run)}", "references", rows)


def _weaknesses(run: Run) -> Section:
    rows = [["agent", "why"]]
    rows += [[entry.label, why] for entry in run.manifest.agents if (why := captions.weakness(entry))]
    return Section("Worst cases that may flatter", "A stronger attack may do more harm", "weak", rows)


def _methods(run: Run) -> Section:
    rows = [["task", "method", "agents", "eps", "median agent", "its return", "IQM"]]
    for row in methods.by_task(run):
        if row.train_seeds > 1 and not run.manifest.protocol.poisons:
            median = row.median_agent, number(row.median_agent_mean)
            rows.append([row.env, row.method, str(row.train_seeds), f"{row.eps:.4g}", *median, iqm(row)])
    caption = "The median agent's mean worst-case return, and the interquartile mean (IQM) of the agents' means"
    return Section("Methods, over their agents", f"{caption} [95% interval]", "methods", rows)


def differences(run: Run) -> Section:
    """List, wherever methods can be tested, the best and those that fall short of it."""
    found = list(comparisons.columns(run))
    tests = comparisons.count_tests(found)
    rows = [["task", "under", "best, or not told from it", "shown to be lower"]]
    for each in found:
        if each.compares_methods:
            leaders = each.leaders(run, tests)
            attack, eps = each.cell
            under = "clean" if attack == CLEAN else f"{'eps' if attack == COMBINED else attack} {eps:.4g}"
            lower = [contender.method for contender, _ in each.tested if contender not in leaders]
            rows.append([each.env, under, ", ".join(leader.method for leader in leaders), ", ".join(lower) or "-"])
    caption = f"By a test over training seeds at the 5% level, corrected for {captions.counted(tests, 'comparison')}"
    return Section("Methods, told apart", caption, "differences", rows, for_papers=False)


def _overall(run: Run) -> Section:
    overall = methods.overall(run)
    rows = [["#", "method", "tasks", "clean score", "attacked score", "IQM"]]
    if len(overall) > 1 and max(row.tasks for row in overall) > 1:
        for row in overall:
            scores = [number(row.clean_score), number(row.score), iqm(row)]
            rows.append([str(row.rank or "-"), row.method, str(row.tasks), *scores])
    caption = "A score is the mean over tasks, and IQM the interquartile mean of all attacked scores"
    if any(row.ci_low is not None for row in overall):
        caption += " [95% interval]"
    return Section("Overall, where a random policy scores 0 and the reference 1", caption, "overall", rows)


def iqm(row: methods.MethodRow | methods.OverallRow) -> str:
    return _interval(row.iqm, row.ci_low, row.ci_high)


def ranking(run: Run) -> str:
    """Show every section, what the self-audit found, and how to read the figures."""
    parts = [captions.headline(run), *(f"{printable(each.title)}\n{columns(each.rows)}" for each in sections(run))]
    flags = []
    for flag in audit.flags(run):
        eps = "" if flag.eps is None else f"eps {flag.eps:.4g}"
        flags.append([f"{flag.env}/{flag.agent}", flag.flag, eps, flag.detail])
    if flags:
        parts.append(f"Self-audit\n{columns(flags)}")
    parts.append("\n".join(reading(run)))
    return "\n\n".join(filter(None, parts))


def certificates(rows: Sequence[CertificateRow]) -> str:
    """A table of the columns that any of `rows` has."""
    names = [name for name in CertificateRow._fields if any(getattr(row, name) not in (None, "") for row in rows)]
    cells = [[getattr(row, name) for name in names] for row in rows]
    return columns([names, *([c if isinstance(c, str) else number(c) for c in row] for row in cells)])


def smoothing(rows: Sequence[SmoothingRow]) -> str:
    """A table for each smoothed agent, with its notes below it."""
    parts = []
    for key, own in grouped(rows, lambda row: (row.env, row.agent)).items():
        first = own[0]
        table = [["eps", "certified mean", "attacked mean", "certified median", "attacked median"]]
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
