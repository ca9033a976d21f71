"""A run's tables for a paper, in Markdown and in LaTeX (with booktabs)."""

import re

from robench.reporting import text
from robench.storage import files
from robench.storage.records import Run

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}  # fmt: skip


def latex_text(words: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in text.printable(words))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)


def markdown(run: Run) -> str:
    parts = [f"# {text.markdown(text.headline(run))}"]
    for title, rows in text.sections(run):
        parts += [f"## {text.markdown(title)}", text.markdown_table([list(map(text.markdown, row)) for row in rows])]
    return "\n\n".join(parts) + "\n"


def latex(run: Run) -> str:
    parts = ["% Needs \\usepackage{booktabs}."]
    for title, rows in text.sections(run):
        header, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in rows)
        lines = [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{latex_text(title)}. {latex_text(text.headline(run))}.}}",
        ]
        lines += [
            rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}",
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
        ]
        parts.append("\n".join([*lines, r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join(parts) + "\n"


def write(run: Run) -> None:
    files.write(run.folder / "tables.md", markdown(run))
    files.write(run.folder / "tables.tex", latex(run))
