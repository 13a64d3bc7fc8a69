"""Picture files of bias and of pullbacks."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.reporting.pictures import INK, MOST_TICKS, PALETTE, as_image, drawing
from certgsvd.svdnet.bias import Bias
from certgsvd.svdnet.pullbacks import Pullbacks

# A grid's measures, in widths of one image. CELL is that width in inches.
CELL, GAP, CAPTION = 0.62, 0.08, 0.3


@public
def plot_bias(bias: Bias, path: str | Path | None = None) -> Figure:
    """Draw the spectrum, and each class's share of energy in the null space and the leading direction."""
    with drawing(path, 11, 3.3) as figure:
        spectrum, null, leading = figure.subplots(1, 3)
        spectrum.plot(range(1, len(bias.sigma) + 1), bias.sigma.numpy(), "o-", color=PALETTE[0], markersize=4)
        title = f"Effective rank {bias.effective_rank:.2f}, σ1/σ2 = {bias.sigma_ratio:.3g}"
        spectrum.set(title=title, xlabel="i", ylabel="σ", ylim=(0, 1.08 * float(bias.sigma[0])))
        spectrum.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _shares(null, bias.classes, bias.null_share, "Energy in the null space", PALETTE[2])
        _shares(leading, bias.classes, bias.leading_share, "Energy along the leading direction", PALETTE[1])
    return figure


def _shares(axes: Axes, classes: Tensor, shares: Tensor, title: str, colour: str) -> None:
    axes.bar(range(len(classes)), shares.numpy(), color=colour)
    marked = range(0, len(classes), 1 + (len(classes) - 1) // MOST_TICKS)
    axes.set_xticks(marked, [str(int(classes[place])) for place in marked])
    axes.set(title=title, xlabel="class")
    axes.xaxis.grid(False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def require_image(sample: Tensor) -> None:
    if as_image(sample) is None:
        raise InputError(
            f"inputs of shape {tuple(sample.shape)} are not grey or colour images, so they cannot "
            "be drawn; save them with -o instead"
        )


@public
def plot_pullbacks(grid: Pullbacks, path: str | Path | None = None) -> Figure:
    """Draw each row beside its samples, with the relative output error under each decoded image."""
    require_image(grid.starts[0])
    rows, columns = grid.error.shape
    width, height = (columns + 1 + (grid.ends is not None)) * (1 + GAP), rows * (1 + CAPTION)
    with drawing(path, max(width * CELL, 4), height * CELL + 0.35) as figure:
        axes = figure.subplots()
        for row, errors in enumerate(grid.relative_error.tolist()):
            cells = [(grid.starts[row], "sample" if grid.ends is None else "from")]
            cells += [(x, f"{error:.1%}") for x, error in zip(grid.x[row], errors, strict=True)]
            cells += [] if grid.ends is None else [(grid.ends[row], "to")]
            for column, (x, caption) in enumerate(cells):
                _cell(axes, x, grid.value_range, column * (1 + GAP), row * (1 + CAPTION), caption)
        axes.set(xlim=(-GAP / 2, width - GAP / 2), ylim=(height, 0))
        axes.set_axis_off()
        kind = "Null-space samples" if grid.ends is None else "A line of outputs"
        axes.set_title(f"{kind}, with relative output errors", fontsize=10.5)
    return figure


def _cell(
    axes: Axes, x: Tensor, value_range: tuple[float, float], left: float, top: float, text: str
) -> None:
    low, high = value_range
    image: Any = as_image((x - low) / ((high - low) or 1))
    pixels = (255 * image).round().to(torch.uint8).expand(-1, -1, 3).numpy()
    axes.imshow(pixels, extent=(left, left + 1, top + 1, top), interpolation="nearest")
    axes.text(left + 0.5, top + 1.04, text, color=INK, fontsize=8, ha="center", va="top")
