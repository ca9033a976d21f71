"""Tables for a terminal."""

from collections.abc import Sequence

from robench.records import CertificateRow, Run
from robench.reporting import tables


def number(value: float | None) -> str:
    """Three or more significant digits, and no exponent in the range of usual returns."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def with_interval(row: tables.LeaderboardRow) -> str:
    return number(row.mean) + ("" if row.ci_low is None else f" [{number(row.ci_low)}, {number(row.ci_high)}]")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns. Lines are never wrapped or cut, so that logs can be searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(printable("  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def ranking(run: Run) -> str:
    """The reward-versus-eps table of each task."""
    protocol = run.manifest.protocol
    parts = [f"{protocol.suite}: worst-case return, mean [95% interval] of {len(protocol.seeds)} episodes"]
    for env, agents in tables.standings(run).items():
        grid = tables.grid(agents)
        rows = [["#", "agent", "method", *(f"eps {eps:.4g}" if eps else "eps 0 (clean)" for eps in grid)]]
        for agent in agents:
            cells = [with_interval(agent.curve[eps]) if eps in agent.curve else "-" for eps in grid]
            rows.append([str(agent.rank), agent.entry.agent, agent.entry.method, *cells])
        hidden = [printable(f"{a.entry.agent}: {tables.HIDDEN}") for a in agents if a.entry.hides_gradients]
        parts.append("\n".join([printable(env), columns(rows), *hidden]))
    return "\n\n".join(parts)


def certificates(rows: Sequence[CertificateRow]) -> str:
    """A table of the columns that any of `rows` has."""
    names = [name for name in CertificateRow._fields if any(getattr(row, name) not in (None, "") for row in rows)]
    cells = [[getattr(row, name) for name in names] for row in rows]
    return columns([names, *([c if isinstance(c, str) else number(c) for c in row] for row in cells)])
