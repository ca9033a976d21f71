"""A run's tables as files, in Markdown and in LaTeX."""

from robench.reporting import text
from robench.reporting.paper import latex, latex_text
from robench.storage import files
from robench.storage.records import Run

__all__ = ["latex", "latex_text", "markdown", "write"]


def markdown(run: Run) -> str:
    parts = [f"# {text.markdown(text.headline(run))}"]
    for title, caption, _, rows in text.sections(run):
        parts.append(f"## {text.markdown(title)}")
        parts += [] if caption == text.headline(run) else [f"{text.markdown(caption)}."]
        parts.append(text.markdown_table([list(map(text.markdown, row)) for row in rows]))
    return "\n\n".join(parts) + "\n"


def write(run: Run) -> None:
    files.write(run.folder / "tables.md", markdown(run))
    files.write(run.folder / "tables.tex", latex(run))
