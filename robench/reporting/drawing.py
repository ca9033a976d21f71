"""The parts of every plot: a grid of panels, a curve, an axis of eps, and the picture as a file.

Layouts are fixed in inches. That is quicker than fitting them, and lets the page cut a figure into its panels.
"""

import io
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from robench.reporting.rows import LeaderboardRow

MARKERS = "osD^vPX*<>"
NEAR = 1.51  # two levels within this factor are joined by a solid line
BOTTOM = 0.45  # the inches below each panel's axes
PRINT_DPI, SCREEN_DPI = 300, 150
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42, "axes.spines.top": False, "axes.spines.right": False}


@contextmanager
def styled() -> Iterator[None]:
    """Keep users' text as text, even where the font lacks a glyph."""
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def gapped(values: Sequence[float | None]) -> NDArray[np.float64]:
    """Turn each None into NaN, which leaves a gap in a plot."""
    return np.array(values, float)


def axes_in(panel: SubFigure, left: float, top: float, sharey: Axes | None = None) -> Axes:
    """Add axes with these margins, in inches."""
    width = panel.bbox.width / panel.dpi
    height = panel.bbox.height / panel.dpi
    box = (left / width, BOTTOM / height, 1 - (left + 0.15) / width, 1 - (top + BOTTOM) / height)
    axes = panel.add_axes(box, sharey=sharey, axisbelow=True)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
    axes.tick_params(labelsize=9)
    axes.grid(color="0.9")
    return axes


def labelled(figure: Figure) -> dict[str, Any]:
    """Collect what a legend shows, once for all panels."""
    found = [zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes]
    return {label: handle for own in found for handle, label in own}


def legend(figure: Figure) -> None:
    """Put the legend beside a figure whose layout is fitted."""
    if lines := labelled(figure):
        figure.legend(lines.values(), lines, loc="outside right center", fontsize="small", frameon=False)


def curve(
    axes: Axes,
    rows: Mapping[float, LeaderboardRow],
    label: str,
    index: int,
    *,
    zero: float = 0,
    added: Collection[float] = (),
    step: float = 0,
) -> None:
    """Plot each level's mean and interval. Level 0 lies at `zero`, and the `added` levels are hollow.

    A solid line joins only levels that are near, or one whole `step` apart. Nothing is known between the others.
    """
    by_place = {level or zero: row for level, row in rows.items() if row.mean is not None}
    places = np.array(sorted(by_place))
    shown = [by_place[place] for place in places]
    means = gapped([row.mean for row in shown])
    colour = f"C{index % 10}"
    axes.plot(places, means, ":", color=colour, linewidth=1.2)
    for first, second in pairwise(range(len(places))):
        if places[second] <= max(NEAR * places[first], places[first] + step):
            axes.plot(places[[first, second]], means[[first, second]], color=colour, linewidth=1.6)
    low = gapped([row.ci_low for row in shown])
    high = gapped([row.ci_high for row in shown])
    axes.vlines(places, low, high, color=colour, linewidth=1, alpha=0.6)
    hollow = np.isin(places, list(added))
    style: Any = {"color": colour, "marker": MARKERS[index % 9], "markersize": 4.5, "linestyle": "", "zorder": 3}
    # A leading space keeps a name that begins with an underscore in the legend.
    axes.plot(places[~hollow], means[~hollow], label=f" {label:.40}", **style)
    axes.plot(places[hollow], means[hollow], markerfacecolor="white", **style)


def eps_axis(axes: Axes, grid: Collection[float], added: Collection[float] = ()) -> float:
    """Make the x axis logarithmic, and return the place of eps 0, which lies left of a break in it.

    The grid's levels get ticks, and so do round numbers where there is room.
    """
    levels = [eps for eps in (*grid, *added) if eps] or [1.0]
    least, most = min(levels), max(levels)
    inches = axes.bbox.width / axes.figure.dpi
    room = max(most / least, 3) ** (0.75 / inches)  # the factor that a tick's label needs
    zero = least / max(room * 1.1, NEAR * 1.01)
    decades = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    ticks: list[float] = []
    for eps in [*grid, *(digit * 10.0**decade for digit in (1, 5, 2) for decade in decades)]:
        if least <= eps <= most and all(max(eps / tick, tick / eps) >= room for tick in ticks):
            ticks.append(eps)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks([zero, *ticks], ["0", *(f"{eps:.3g}" for eps in ticks)])
    axes.set_xlim(zero / room**0.3, most * room**0.3)
    gap: Any = {"ha": "center", "va": "center", "bbox": {"color": "white", "pad": 0}, "fontsize": 9}
    axes.text(math.sqrt(zero * least), 0, "//", transform=axes.get_xaxis_transform(), **gap)
    return zero


@styled()
def picture(figure: Figure) -> Image.Image:
    """Draw a figure for print. A grid of panels is large enough at the screen's resolution."""
    figure.dpi = SCREEN_DPI if figure.subfigs[1:] else PRINT_DPI
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.info["dpi"] = (figure.dpi, figure.dpi)
    return image


def png(image: Image.Image, software: str | None = None) -> bytes:
    """Encode a plot with 256 colours, which look the same in a third of the bytes."""
    notes = PngInfo()
    if software:
        notes.add_text("Software", software)
    reduced = image.quantize(method=Image.Quantize.FASTOCTREE)
    reduced.putpalette([255 if part > 252 else part for part in reduced.getpalette() or ()])  # white stays white
    stream = io.BytesIO()
    reduced.save(stream, "PNG", dpi=image.info["dpi"], pnginfo=notes)
    return stream.getvalue()


@styled()
def pdf(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="pdf", metadata={"CreationDate": None})
    return stream.getvalue()


def for_the_screen(plot: bytes | Image.Image) -> bytes:
    """Make a PNG of a plot at the screen's resolution."""
    image = Image.open(io.BytesIO(plot)) if isinstance(plot, bytes) else plot
    dpi, _ = image.info.get("dpi", (PRINT_DPI, PRINT_DPI))
    smaller = image.convert("RGB").reduce(max(1, round(dpi / SCREEN_DPI)))
    smaller.info["dpi"] = (SCREEN_DPI, SCREEN_DPI)
    return png(smaller)


def panels_of(figure: Figure, image: Image.Image) -> list[bytes]:
    """Cut a figure's picture into a PNG for each panel, which the page lays out to fit the screen."""
    pngs = []
    for panel in figure.subfigs:
        left, bottom, right, top = panel.bbox.extents
        pngs.append(for_the_screen(image.crop((left, image.height - top, right, image.height - bottom))))
    return pngs
