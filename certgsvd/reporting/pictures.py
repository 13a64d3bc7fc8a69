"""Plots and images in one style, as files and as data: URLs. An SVG shown as an image can run no script."""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import matplotlib.image
import matplotlib.style
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.files import write_whole
from certgsvd.reporting.outline import Exhibit, Plot, Series
from certgsvd.reporting.text import clipped

FORMATS = ("png", "svg", "pdf")
# The last is a grey, for what only gives context.
PALETTE = ("#1f5fbf", "#d9640f", "#16876a", "#a8409c", "#c22f3e", "#2a9fc9", "#8a6d1a", "#7c8594")
INK, RULE = "#465060", "#e4e8ee"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a layer's name is a dollar sign.
    "svg.fonttype": "none",  # The browser draws the text, in any script that it has a font for.
    "svg.hashsalt": "certgsvd",  # The same certificates give the same file.
    "font.size": 10.5,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": PALETTE[-1],
    "axes.labelcolor": INK,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "xtick.color": INK,
    "ytick.color": INK,
}
MOST_TICKS, TICK_SHOWN, LEVEL_LETTERS, MOST_MARKS = 12, 24, 44, 32
# A heat map labels so many columns, and writes its numbers out if it has no more.
MOST_NUMBERED = 8
MOST_PIXELS, LEAST_IMAGE_SIDE = 256, 8


def colour_of(series: Series) -> str:
    return PALETTE[series.colour]


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # In an SVG, matplotlib's fonts only measure the text.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class Picture(Figure):
    """A figure that is saved in the reports' style, and that a notebook shows without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with styled():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def picture_format(path: str | Path) -> str:
    ending = Path(path).suffix.lower().removeprefix(".")
    if ending not in FORMATS:
        raise InputError(f"cannot draw {path}: a picture's name must end in .{', .'.join(FORMATS)}")
    return ending


@contextlib.contextmanager
def drawing(path: str | Path | None, width: float, height: float) -> Iterator[Figure]:
    """A figure in the reports' style, measured in inches. With a path, it is written whole at the end."""
    ending, buffer = path and picture_format(path), io.BytesIO()
    with styled():
        yield (figure := Picture(figsize=(width, height), layout="constrained"))
    if path:
        figure.savefig(buffer, format=ending)
        write_whole(path, buffer.getvalue())


def drawn(plot: Plot) -> str:
    with styled():
        draw(plot, figure := Picture(figsize=(4.8, 3.15), layout="constrained"))
    return as_url(figure)


def draw(plot: Plot, figure: Figure) -> None:
    axes = figure.subplots()
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    KINDS[plot.kind](axes, plot)


def keys(plot: Plot) -> list[Line2D]:
    """For a legend."""
    return [
        Line2D([], [], color=colour_of(series), linestyle="--" if series.dashed else "-", label=series.label)
        for series in plot.series
    ]


def as_url(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return _url("image/svg+xml", buffer)


def _line(axes: Axes, series: Series, **style: Any) -> None:
    dashes = (0, (3, 1.5)) if series.dashed else "-"
    axes.plot(series.x, series.y, color=colour_of(series), linestyle=dashes, linewidth=1.9, **style)


def _logarithmic(axes: Axes, plot: Plot) -> None:
    """The axis is linear in log10, so that it reaches past float64's range."""
    for series in plot.series:
        if series.joined:
            _line(axes, series, marker="o" if len(series.x) <= MOST_MARKS else "", markersize=4.5)
        else:
            axes.plot(
                series.x, series.y, "_", color=colour_of(series), markersize=16, markeredgewidth=3, zorder=3
            )
    values = [value for series in plot.series for value in series.y] or [0.0]
    low, high = min(values), max(values)
    room = max((high - low) / 16, (0.7 - (high - low)) / 2)
    low, high = low - room, high + room
    if high - low > 3:
        powers = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]).tick_values(low, high)
        ticks = [(1, round(power)) for power in powers]
    else:
        leading = (1, 2, 5) if high - low > 1.2 else (1, 2, 3, 5, 7)
        ticks = [(digit, power) for power in range(math.floor(low), math.ceil(high) + 1) for digit in leading]
    labels = [text_up(Decimal(f"{digit}e{power}"), 4) for digit, power in ticks]
    axes.set_yticks([math.log10(digit) + power for digit, power in ticks], labels)
    axes.set_ylim(low, high)


def _layers(axes: Axes, plot: Plot) -> None:
    _logarithmic(axes, plot)
    places = range(len(plot.layers) - 1, -1, -math.ceil(len(plot.layers) / MOST_TICKS))[::-1]
    names = [clipped(plot.layers[place], TICK_SHOWN) for place in places]
    level = max(map(len, names)) * len(names) <= LEVEL_LETTERS
    slant: dict[str, Any] = {} if level else {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(places, names, fontsize=9.5, **slant)
    axes.set_xlim(-0.35, len(plot.layers) - 0.65)


def _ranks(axes: Axes, plot: Plot) -> None:
    _logarithmic(axes, plot)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _accuracy(axes: Axes, plot: Plot) -> None:
    for proved, attacked in zip(plot.series[::2], plot.series[1::2], strict=True):
        axes.fill_between(
            proved.x, proved.y, attacked.y, step="pre", color=colour_of(proved), alpha=0.08, linewidth=0
        )
        _line(axes, attacked, drawstyle="steps-pre")
        _line(axes, proved, drawstyle="steps-pre")
    end = plot.series[0].x[-1]
    if plot.eps is not None and plot.eps < end:
        axes.axvline(plot.eps, color=INK, linewidth=0.9, linestyle=":")
        axes.text(plot.eps + end / 100, 0.99, "eps", color=INK, va="top")
    axes.set(xlim=(0, end), ylim=(-0.01, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _heat(axes: Axes, plot: Plot) -> None:
    """The upper ends above the lower ones, on one scale with 0 in its middle."""
    assert plot.cells is not None
    cells, figure = plot.cells.flip(0).nan_to_num(math.nan, math.nan, math.nan), axes.figure
    reach, (_, rows, columns) = min(float(cells.nan_to_num(0).abs().max()), 1e300) or 1.0, cells.shape
    colours = matplotlib.colormaps["RdBu_r"].with_extremes(bad=PALETTE[-1])
    places = range(0, columns, math.ceil(columns / MOST_NUMBERED))
    axes.remove()
    both = figure.subplots(2, sharex=True)
    for panel, name, values in zip(both, ("at most", "at least"), cells, strict=True):
        image = panel.imshow(
            values.numpy(), colours, vmin=-reach, vmax=reach, aspect="auto", interpolation="nearest"
        )
        panel.set_title(name, loc="left", fontsize=9.5, color=INK, pad=3)
        panel.set(ylabel=plot.y_label, xticks=places, xticklabels=[plot.layers[place] for place in places])
        panel.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        panel.grid(False)
        if rows <= MOST_NUMBERED // 2 + 1 and columns <= MOST_NUMBERED:
            for (row, column), value in np.ndenumerate(values.numpy()):
                text = (text_up if name == "at most" else text_down)(value, 2) if math.isfinite(value) else ""
                ink = "white" if abs(value) > 0.6 * reach else "black"
                panel.text(column, row, text, ha="center", va="center", fontsize=8, color=ink)
    panel.set_xlabel(plot.x_label)
    figure.colorbar(image, ax=both).outline.set_visible(False)


def _intervals(axes: Axes, plot: Plot) -> None:
    """A wide bar between each row's outer ends, and a narrow one between its inner ends."""
    assert plot.cells is not None
    cells = plot.cells.clamp(-1e300, 1e300).where(plot.cells.isfinite(), plot.cells)
    finite = cells[cells.isfinite()].tolist() or [0.0]
    room = (max(finite) - min(finite)) / 16 or abs(finite[0]) / 16 or 1.0
    low, high = min(finite) - room, max(finite) + room
    # An end that is not proved runs off the plot.
    ends, places, width = cells.clamp(low, high).T.numpy(), range(len(cells)), min(200 / len(cells), 22)
    axes.vlines(places, ends[0], ends[3], colour_of(plot.series[0]), linewidth=width, alpha=0.55)
    for series in plot.series[1:]:
        axes.vlines(places, ends[1], ends[2], colour_of(series), linewidth=width / 3)
        axes.plot(
            places, ends[1], "_", places, ends[2], "_", color=colour_of(series), markersize=width, mew=2
        )
    marked = places[:: math.ceil(len(places) / MOST_TICKS)]
    axes.set_xticks(marked, [plot.layers[place] for place in marked])
    axes.set(xlim=(-0.6, len(cells) - 0.4), ylim=(low, high))
    axes.xaxis.grid(False)


def _points(axes: Axes, plot: Plot) -> None:
    for series in plot.series:
        style = "o-" if series.joined else "o"
        axes.plot(series.x, series.y, style, color=colour_of(series), drawstyle="steps-post", markersize=4)


KINDS = {
    "intervals": _intervals,
    "points": _points,
    "layers": _layers,
    "ranks": _ranks,
    "accuracy": _accuracy,
    "heat": _heat,
}


def as_image(sample: Tensor) -> Tensor | None:
    """As (height, width, channels), if the shape is that of a grey or colour image."""
    sample = sample.squeeze().double()
    if sample.ndim == 2:
        sample = sample[..., None]
    elif sample.ndim == 3 and len(sample) == 3:
        sample = sample.permute(1, 2, 0)
    is_image = sample.ndim == 3 and sample.shape[2] in (1, 3) and min(sample.shape[:2]) >= LEAST_IMAGE_SIDE
    return sample if is_image else None


def signed_image(change: Tensor) -> Tensor:
    """Magnified to fill the range from 0 to 1, with 0 at grey."""
    return (0.5 + change / change.abs().max() / 2).nan_to_num(0.5)


def panels(exhibit: Exhibit) -> dict[str, str]:
    """By caption: the sample and, on the same scale, its counterexample, then their difference magnified."""
    if exhibit.signed:
        return {"change": _png(signed_image(exhibit.sample))}
    images = {"sample": exhibit.sample}
    if exhibit.counterexample is not None:
        images["attacked"] = exhibit.counterexample
    low, high = float(exhibit.sample.min()), float(exhibit.sample.max())
    low, high = (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)
    shown = {caption: (image - low) / (high - low) for caption, image in images.items()}
    if exhibit.counterexample is not None:
        shown["change"] = signed_image(exhibit.counterexample - exhibit.sample)
    return {caption: _png(image) for caption, image in shown.items()}


def _png(image: Tensor) -> str:
    step, buffer = math.ceil(max(image.shape) / MOST_PIXELS), io.BytesIO()
    levels = (255 * image[::step, ::step].nan_to_num(0.5).clamp(0, 1)).round().to(torch.uint8)
    pixels = levels.expand(-1, -1, 3).contiguous().numpy()
    matplotlib.image.imsave(buffer, pixels, format="png", origin="upper", metadata={"Software": None})  # type: ignore[dict-item]
    return _url("image/png", buffer)


def _url(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
