"""A finished run as Python users see it, and `report`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from robench.errors import InputError
from robench.reporting import breaking, captions, tables, text
from robench.reporting.rows import LeaderboardRow
from robench.specs.manifest import MANIFEST, AgentRecord
from robench.storage import earlier, files, records
from robench.storage.files import StrPath

if TYPE_CHECKING:
    from pandas import DataFrame


def _frame(rows: Sequence[tuple[object, ...]], columns: Sequence[str]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(list(rows), columns=list(columns))


@dataclass(frozen=True)
class Results:
    """A finished run. It prints as the ranked table.

    Its tables are pandas DataFrames, with the columns of the CSV files of the same names.

    Attributes:
        run: The records from which the tables are made.
    """

    run: records.Run

    @property
    def folder(self) -> Path:
        """The run's folder, which holds `report.html`."""
        return self.run.folder

    @property
    def leaderboard(self) -> "DataFrame":
        """The mean return and its interval, for each agent, attack and eps. A figure that is unknown is NaN."""
        frame = _frame(tables.leaderboard(self.run), LeaderboardRow._fields)
        return frame.astype({name: float for name in frame if frame[name].isna().all()})

    @property
    def breaking(self) -> "DataFrame":
        """For each agent, the eps between which its worst case falls below half of its clean return."""
        return _frame(breaking.rows(self.run), breaking.Breaking._fields).astype({"broken": float})

    @property
    def episodes(self) -> "DataFrame":
        """The return and length of every episode, and whether it ended in a fall or in success."""
        return _frame(self.run.episode_table(), records.EPISODES_HEADER)

    @property
    def certificates(self) -> "DataFrame":
        """How far the actions can move, for each agent, eps and bound method."""
        return _frame(self.run.certificates, records.CertificateRow._fields)

    @property
    def certified_returns(self) -> "DataFrame":
        """For discrete actions, a lower bound on the return, for each agent, eps and seed."""
        return _frame(self.run.certified_returns, records.ReturnRow._fields)

    def __repr__(self) -> str:
        return text.ranking(self.run)


def _covered(entry: AgentRecord, others: Sequence[AgentRecord]) -> bool:
    return any(
        (entry.stored or entry.key, entry.smoothing) == (other.stored or other.key, other.smoothing)
        and {*entry.eps, *entry.attacks, *entry.cells} <= {*other.eps, *other.attacks, *other.cells}
        for other in others
    )


def _named_by(variant: Callable[[AgentRecord], str], runs: Sequence[records.Run]) -> list[records.Run]:
    """Give one agent a row for each of its variants, such as other task arguments, with the variant in its name."""
    variants: dict[tuple[str, str], set[str]] = {}
    for entry in (entry for run in runs for entry in run.manifest.agents):
        variants.setdefault(entry.key, set()).add(variant(entry))
    renamed = []
    for run in runs:
        marked = [entry for entry in run.manifest.agents if len(variants[entry.key]) > 1 and variant(entry)]
        renamed.append(run.renamed({entry.key: f"{entry.agent} ({variant(entry)})" for entry in marked}))
    return renamed


def _named_apart(runs: Sequence[records.Run]) -> list[records.Run]:
    """Different agents of one name, such as two `model.zip`, get their run's folder before it."""
    weights: dict[tuple[str, str], set[str | None]] = {}
    for entry in (entry for run in runs for entry in run.manifest.agents):
        weights.setdefault(entry.key, set()).add(entry.stored)
    labels = [run.folder.resolve().name for run in runs]
    if len(set(labels)) < len(labels):
        labels = [run.folder.as_posix() for run in runs]
    return [
        run.renamed({key: f"{label}/{key[1]}" for key, stored in weights.items() if len(stored) > 1})
        for run, label in zip(runs, labels, strict=True)
    ]


def report(*folders: StrPath, out: StrPath | None = None) -> Results:
    """Make a run's tables, plots and page again from its episodes, or merge runs into `out`. Adds PDF figures.

    Args:
        *folders: The folders of finished runs, which must have followed the same settings.
        out: The folder to write; by default the run's own, or `results/report` for several.
    """
    from robench.reporting.folder import claim
    from robench.reporting.merging import merge

    if not folders:
        raise InputError("no run to report; give its folder")
    runs = [records.load(Path(folder), with_leaderboard=False) for folder in folders]
    for run in runs:
        run.require_complete(run.manifest.agents)
    target = Path(out) if out is not None else runs[0].folder if len(runs) == 1 else Path("results", "report")
    if out is not None and (target / MANIFEST).exists():
        held, merged = records.load_manifest(target), [entry for run in runs for entry in run.manifest.agents]
        if held.protocol != runs[0].manifest.protocol or not all(_covered(entry, merged) for entry in held.agents):
            raise InputError(f"{target}: holds other results, which would be lost; choose another --out")
    with files.exclusive(target):
        claim(target)
        if out is None and runs[1:]:
            earlier.keep_run(target, runs)
        runs = _named_by(captions.smoothing, _named_by(captions.task_args, runs))
        return Results(merge(_named_apart(runs), target, pdf=True))
