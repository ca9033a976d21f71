"""A training run's metrics: a CSV, a learning curve, and TensorBoard events where that is installed."""

import csv
import importlib.util
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from robench.storage import files


def write_metrics(
    folder: Path, history: Sequence[Mapping[str, float]], names: Sequence[str], plot: str | None = None
) -> None:
    """Write `metrics.csv`, and `learning_curve.png` when `plot` gives it a title."""
    text = io.StringIO()
    writer = csv.DictWriter(text, ["step", "seconds", "return", *names], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: value if key == "step" else f"{value:.6g}" for key, value in row.items()} for row in history)
    files.write(folder / "metrics.csv", text.getvalue())
    if plot is None:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    steps = [row["step"] for row in history]
    axes.plot(steps, [row["return"] for row in history], marker=".")
    axes.set(xlabel="environment steps", ylabel="clean return")
    axes.set_title(plot, parse_math=False)
    axes.ticklabel_format(axis="x", scilimits=(0, 4))
    axes.grid(alpha=0.3)
    if any(row.get("eps") for row in history):
        side = axes.twinx()
        side.plot(steps, [row["eps"] for row in history], color="grey", linestyle="--")
        side.set_ylabel("training eps (dashed)")
    with files.atomic(folder / "learning_curve.png") as stream:
        figure.savefig(stream, format="png", dpi=90)


def write_tensorboard(folder: Path, row: Mapping[str, float]) -> None:
    """Add one evaluation to `tensorboard/`."""
    if importlib.util.find_spec("tensorboard") is None:
        return
    from tensorboard.summary import Writer

    writer = Writer(str(folder / "tensorboard"))
    for name, value in row.items():
        if name != "step":
            writer.add_scalar(name, value, int(row["step"]))
    writer.close()
