"""Picture files of a GSVD's spectrum, of its input directions, and of spectra against the radius."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from torch import Tensor

from certgsvd.analyses.gsvd.result import CertifiedGSVD
from certgsvd.analyses.gsvd.spectra import Spectra, proved_slopes
from certgsvd.calls import public
from certgsvd.core.rigor.scalar import text_down
from certgsvd.reporting.pictures import INK, PALETTE, as_image, drawing, signed_image

DIRECTIONS_SHOWN, DIRECTIONS_ACROSS = 10, 5
ANCHORS_SHOWN, ANCHORS_ACROSS, CURVES_SHOWN = 6, 3, 10
# Slopes this far below their curve's largest are σ's floor, which would squeeze the others together.
LEAST_SHARE = 1e-4


@public
def plot_gsvd(svd: CertifiedGSVD, path: str | Path | None = None) -> Figure:
    """Draw the proved slope along each column of U over the one seen, and the leading input directions."""
    slopes, seen = proved_slopes(svd).cpu(), svd.sigma_witness.cpu()
    directions = svd.directions[:DIRECTIONS_SHOWN].detach().cpu()
    with drawing(path, 11 if len(directions) else 4.8, 3.6) as figure:
        panels: Any = figure.subfigures(1, 2, width_ratios=(4, 6.5)) if len(directions) else [figure]
        axes, ranks = panels[0].subplots(), np.arange(1, len(slopes) + 1)
        style: dict[str, Any] = {"marker": "o" * (len(ranks) <= 32), "markersize": 4}
        axes.plot(ranks, slopes.numpy(), color=PALETTE[0], label="proved: σ·√(1 − ε)", **style)
        if len(directions):
            shown = seen.where(seen > 0, math.nan).numpy()
            axes.plot(ranks, shown, color=PALETTE[1], linestyle="--", label="seen by a witness", **style)
            axes.fill_between(ranks, shown, slopes.numpy(), color=PALETTE[0], alpha=0.08, linewidth=0)
            _directions(panels[1], directions, seen)
        pairs = "from the anchor" if svd.anchored else "between any two inputs"
        axes.set(title=f"Slopes {pairs}", xlabel="column i of U")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _logarithmic(axes, slopes, seen)
        axes.legend(frameon=False)
    return figure


def _directions(panel: Any, directions: Tensor, seen: Tensor) -> None:
    """As images where the inputs are, and else entry by entry."""
    across = min(len(directions), DIRECTIONS_ACROSS)
    grid = panel.subplots(math.ceil(len(directions) / across), across, squeeze=False)
    is_image = as_image(directions[0]) is not None
    panel.suptitle("Input directions, with the slope seen" + " (grey is 0)" * is_image, fontsize=12.5)
    for rank, axes in enumerate(grid.flat):
        axes.set_axis_off()
        if rank >= len(directions):
            continue
        axes.set_title(f"{rank + 1}: {text_down(float(seen[rank]), 3)}", fontsize=9.5, color=INK)
        if (image := as_image(directions[rank])) is not None:
            axes.imshow(signed_image(image).expand(-1, -1, 3).numpy(), interpolation="nearest")
        else:
            values = directions[rank].flatten().numpy()
            axes.stairs(values, np.arange(len(values) + 1) - 0.5, fill=True, color=PALETTE[0])
            reach = 1.05 * float(directions.abs().max()) or 1.0
            axes.set_axis_on()
            axes.set(ylim=(-reach, reach), xlabel="input")
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
            axes.tick_params(labelsize=8, labelleft=rank % across == 0)


@public
def plot_against_radius(found: Spectra, path: str | Path | None = None) -> Figure:
    """Draw each anchor's proved slopes against the radius, between the Jacobian's and the whole domain's."""
    count, curves = min(len(found.gsvds), ANCHORS_SHOWN), min(found.jacobian.shape[1], CURVES_SHOWN)
    across, radii = min(count, ANCHORS_ACROSS), found.radii.numpy()
    rows, slopes, seen = (
        math.ceil(count / across),
        found.slopes[..., :curves],
        found.sigma_witness[..., :curves],
    )
    whole = None if found.whole is None else proved_slopes(found.whole)[:curves]
    step = max((radii[-1] / radii[0]) ** 0.14, 2)
    left, right = radii[0] / step, radii[-1] * step
    colours = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, curves)))
    with drawing(path, max(3.7 * across + 0.9, 6.6), 3.3 * rows + 0.5) as figure:
        grid = figure.subplots(rows, across, sharey=True, squeeze=False)
        for number, axes in enumerate(grid.flat):
            if number >= count:
                axes.set_axis_off()
                continue
            for rank in range(curves):
                own: dict[str, Any] = {"color": colours(rank), "markersize": 4}
                axes.plot(radii, slopes[number, :, rank].numpy(), ".-", **own)
                axes.plot(left, float(found.jacobian[number, rank]), "D", **own)
                if whole is not None:
                    axes.plot(right, float(whole[rank]), "s", **own)
            for rank in {0, curves - 1}:
                axes.plot(radii, seen[number, :, rank].numpy(), ":", color=colours(rank))
            axes.set(title=f"Anchor {number}", xlabel="radius of the ball", xscale="log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        ends = [slopes[:count], seen[:count], found.jacobian[:count, :curves]]
        _logarithmic(grid[0, 0], *ends, *[] if whole is None else [whole])
        grid[0, 0].set(ylabel="slope from the anchor")
        marks: dict[str, Any] = {
            "the Jacobian": ("D", ""),
            "proved": (".", "-"),
            "seen (first and last)": ("", ":"),
        }
        marks |= {} if whole is None else {"all pairs": ("s", "")}
        handles = [Line2D([], [], color=INK, marker=mark, linestyle=line) for mark, line in marks.values()]
        figure.legend(handles, marks, loc="outside lower center", ncols=len(marks), frameon=False)
        scale = ScalarMappable(BoundaryNorm(np.arange(curves + 1) + 0.5, curves), colours)
        bar = figure.colorbar(
            scale, ax=grid, label="column i of U", ticks=range(1, curves + 1), pad=0.02, aspect=30
        )
        bar.ax.invert_yaxis()
        bar.minorticks_off()
    return figure


def _logarithmic(axes: Axes, *curves: Tensor) -> None:
    shown = torch.cat([values[values > LEAST_SHARE * values.max()] for values in curves])
    low, high = map(float, shown.aminmax())
    axes.set(yscale="log", ylim=(low / 1.25, high * 1.25))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
