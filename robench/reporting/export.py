"""A run's tables as files, in Markdown and in LaTeX."""

from robench.reporting import captions, text
from robench.reporting.paper import latex
from robench.storage import files
from robench.storage.records import Run


def markdown(run: Run) -> str:
    parts = [f"# {text.markdown(captions.headline(run))}"]
    for section in text.sections(run):
        parts.append(f"## {text.markdown(section.title)}")
        if section.caption != captions.headline(run):
            parts.append(f"{text.markdown(section.caption)}.")
        parts.append(text.markdown_table([list(map(text.markdown, row)) for row in section.rows]))
    if sentences := text.reading(run):
        parts += ["## Reading the figures", text.markdown(" ".join(sentences))]
    return "\n\n".join(parts) + "\n"


def printed(run: Run) -> dict[str, str]:
    return {"tables.md": markdown(run), "tables.tex": latex(run)}


def write(run: Run) -> None:
    for name, content in printed(run).items():
        files.write(run.folder / name, content)
