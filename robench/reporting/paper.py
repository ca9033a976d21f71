"""A run's tables for a paper: a row for each method and a column for each attack, and then the printed tables."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from robench.reporting import captions, levels, tables, text
from robench.reporting.tables import LeaderboardRow, Standing
from robench.storage import files
from robench.storage.records import CLEAN, COMBINED, Run

PREAMBLE = r"""% Needs \usepackage{booktabs}. With graphicx too, wide tables shrink to the line.
\providecommand{\resizebox}[3]{#3}"""
MOST_DECIMALS = 6
FLOATS_AT_ONCE = 16  # LaTeX holds back only so many
_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "×": r"$\times$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}  # fmt: skip


def latex_text(words: str) -> str:
    plain = "".join(_ESCAPES.get(character, character) for character in text.printable(words))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", plain)


class _Figure(NamedTuple):
    mean: float | None
    std: float | None = None


class _Line(NamedTuple):
    """A method's agents, or one agent alone."""

    name: str
    agents: Sequence[Standing]

    def rows(self, attack: str, eps: float) -> list[LeaderboardRow | None]:
        return [next((r for r in agent.rows if (r.attack, r.eps) == (attack, eps)), None) for agent in self.agents]

    def figure(self, attack: str, eps: float) -> _Figure:
        rows = self.rows(attack, eps)
        means = [row.mean for row in rows if row and row.mean is not None]
        if len(means) < len(rows):
            return _Figure(None)
        return _Figure(fmean(means), stdev(means) if means[1:] else rows[0] and rows[0].std)

    def reference(self, attack: str, eps: float) -> float | None:
        figures = {row and row.reference for row in self.rows(attack, eps)}
        return figures.pop() if len(figures) == 1 else None


def _lines(run: Run, agents: Sequence[Standing]) -> list[_Line]:
    method_of = {entry.key: pool.method for pool in tables.pooled(run) for entry in pool.members}
    found: dict[tuple[bool, str], list[Standing]] = {}
    for agent in agents:
        key = agent.entry.key
        found.setdefault((key in method_of, method_of.get(key, agent.entry.agent)), []).append(agent)
    return [_Line(name, own) for (_, name), own in found.items()]


def _column(figures: Sequence[_Figure]) -> list[str]:
    """Mean ± sd, with the highest in bold. Means that print alike tie."""
    best = text.number(max((figure.mean for figure in figures if figure.mean is not None), default=math.nan))
    cells = []
    for mean, std in figures:
        shown = "--" if mean is None else _with_spread(mean, std)
        cells.append(rf"\textbf{{{shown}}}" if text.number(mean) == best and len(figures) > 1 else shown)
    return cells


def _with_spread(mean: float, std: float | None) -> str:
    """Both have the decimals that give the mean three digits."""
    decimals = min(max(0, 2 - math.floor(math.log10(abs(mean)))), MOST_DECIMALS) if mean else 0
    return latex_text(f"{mean:.{decimals}f}") + ("" if std is None else rf" $\pm$ {std:.{decimals}f}")


def _table(caption: str, label: str, alignment: str, rows: Sequence[Sequence[str]]) -> str:
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{caption}}}",
            rf"\label{{tab:{label}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _label(run: Run, *parts: str) -> str:
    return ":".join(files.safe_name(part) for part in (run.manifest.protocol.suite, *parts))


def _spread_in_words(run: Run, lines: Sequence[_Line]) -> str:
    episodes, trained = len(run.manifest.protocol.seeds), len(run.manifest.agents[0].train_seeds)
    over_seeds = f"over training seeds, each with its mean of {episodes} episodes"
    if trained or all(line.agents[1:] for line in lines):
        return over_seeds
    several = any(line.agents[1:] for line in lines)
    return f"over {episodes} episodes" + (f"; for a method with several seeds, {over_seeds}" if several else "")


def _paper_table(
    run: Run, lines: Sequence[_Line], columns: dict[str, tuple[str, float]], subject: str, label: str, remark: str = ""
) -> str:
    """`columns` gives each heading's attack and eps."""
    cells = {"Method": [latex_text(line.name) for line in lines]}
    if any(line.agents[1:] or line.agents[0].entry.train_seeds for line in lines):
        cells["Seeds"] = [str(len(line.agents[0].entry.train_seeds) or len(line.agents)) for line in lines]
    cells |= {latex_text(name): _column([line.figure(*cell) for line in lines]) for name, cell in columns.items()}
    for name, cell in columns.items():
        published = [line.reference(*cell) for line in lines]
        if any(figure is not None for figure in published):
            words = ["--" if figure is None else latex_text(text.number(figure)) for figure in published]
            cells[f"Published {name.lower()}"] = words
    sources = {agent.entry.published.source for line in lines for agent in line.agents if agent.entry.published}
    cited = f" Published figures: {'; '.join(sorted(sources - {''}))}." if sources - {""} else ""
    spread = rf"Mean return $\pm$ standard deviation {_spread_in_words(run, lines)}."
    caption = (
        f"{latex_text(subject)}. {spread}{latex_text(remark)} The highest of each column is bold.{latex_text(cited)}"
    )
    return _table(caption, label, "l" + "r" * (len(cells) - 1), [list(cells), *zip(*cells.values(), strict=True)])


def _under_attacks(run: Run, env: str, agents: list[Standing]) -> Iterator[str]:
    lines, unit = _lines(run, agents), captions.unit(run.manifest.protocol)
    attacks = dict.fromkeys(attack for agent in agents for attack in agent.entry.played)
    rules = " or ".join(sorted({captions.rule(agent.entry) for agent in agents}))
    for eps in tables.grid(agents)[1:]:
        columns = {"Clean": (CLEAN, 0.0), **{name: (name, eps) for name in attacks}, "Worst case": (COMBINED, eps)}
        remark = f" The worst case is {rules} over all attacks, at this eps or a smaller one."
        subject, label = f"{env} at eps {eps:.4g} (unit: {unit})", _label(run, env, f"eps-{eps:.12g}".replace(".", "p"))
        yield _paper_table(run, lines, columns, subject, label, remark)


def _under_faults(run: Run, env: str, agents: list[Standing]) -> Iterator[str]:
    """One table for each fault, with a column for each level."""
    lines = [_Line(agent.entry.agent, [agent]) for agent in agents]
    for name, fault in {name: a.entry.faults[name] for a in agents for name in a.entry.played}.items():
        grid = sorted({level for agent in agents for attack, level in agent.entry.cells if attack == name})
        columns = {"Clean": (CLEAN, 0.0)} | {levels.amount(fault, level): (name, level) for level in grid}
        yield _paper_table(run, lines, columns, f"{env} under {name} ({levels.subject(fault)})", _label(run, env, name))


def latex(run: Run) -> str:
    of_task = _under_faults if run.manifest.protocol.faults else _under_attacks
    found = [table for env, agents in tables.standings(run).items() for table in of_task(run, env, agents)]
    for title, caption, label, rows in () if run.manifest.protocol.faults else text.sections(run):
        cells = [list(map(latex_text, row)) for row in rows]
        found.append(_table(latex_text(f"{title}. {caption}."), _label(run, label), "l" * len(rows[0]), cells))
    parts = [PREAMBLE]
    for count, table in enumerate(found, start=1):
        parts += [table, r"\clearpage"] if count % FLOATS_AT_ONCE == 0 else [table]
    return "\n\n".join(parts) + "\n"
