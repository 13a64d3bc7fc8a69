"""The curves that a report plots, from stored certificates. `pictures` draws them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from certgsvd.analyses.lipschitz.growth import Layer
from certgsvd.reporting.advice import RadiusBrackets
from certgsvd.reporting.claims import NORM_NAMES
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.outline import Plot, Series
from certgsvd.reporting.ranges import RangeTable
from certgsvd.reporting.spectra import SLOPES, SpectrumTable

# Brackets, the number of all samples, and a label and a colour for the proved curve and for the attack's.
Curve = tuple[RadiusBrackets, int, tuple[str, int], tuple[str, int]]

UNBROKEN = "Not broken by the attack"
CURVE_POINTS, MOST_INTERVALS = 400, 48
# Places in the palette.
PROVED, FOUND, BLOCKS = 0, 1, -1


def growth_plot(layers: Sequence[Layer]) -> Plot | None:
    curves = [
        ("Block rules", [layer.blocks for layer in layers], BLOCKS),
        ("Bound", [layer.bound for layer in layers], PROVED),
        ("Witness", [layer.witness for layer in layers], FOUND),
    ]
    series = []
    for label, values, colour in curves:
        known = {place: value for place, value in enumerate([0.0, *values]) if value is not None}
        if len(known) > 1:
            # A line across the layers that have no bound would pass for one.
            joined = colour != PROVED or len(known) > len(values)
            series.append(Series(label, list(known), list(known.values()), colour, colour != PROVED, joined))
    if not series:
        return None
    caption = (
        "Tightness is lost where a bound pulls away from the witness. "
        "An ellipsoid that spans several layers proves a bound only at its end."
    )
    names = ["input", *(layer.name for layer in layers)]
    return Plot("layers", "Growth through the layers", caption, "", "gain from the input", series, names)


def spectrum_series(values: Tensor, label: str, colour: int, dashed: bool = False) -> Series:
    decades = {rank: math.log10(value) for rank, value in enumerate(values.tolist(), 1) if value}
    return Series(label, list(decades), list(decades.values()), colour, dashed)


def spectrum_plot(series: Sequence[Series]) -> Plot:
    caption = "Along column i of U, the output moves from f(x₀) at most σᵢ times as far as x is from x₀."
    return Plot("ranks", "Spectrum", caption, "i", "σ", series)


def slopes_plot(table: SpectrumTable) -> Plot:
    if not table.seen.any():
        return spectrum_plot([spectrum_series(table.sigma, "σ", PROVED)])
    series = [
        spectrum_series(table.slopes, "Proved", PROVED),
        spectrum_series(table.seen, "Seen", FOUND, True),
    ]
    return Plot("ranks", "Spectrum", SLOPES, "i", "slope", series)


def heat_map(table: DerivativeTable) -> Plot:
    caption = (
        "Each derivative lies between its two cells. Where both have the same hue, the output is monotone "
        "in that input. Grey means that no bound is proved."
    )
    cells, names = torch.stack([-table.bounds[1], table.bounds[0]]), list(map(str, table.inputs))
    return Plot("heat", "Proved bounds on ∂output/∂input", caption, "input", "output", (), names, cells=cells)


def range_plot(table: RangeTable) -> Plot:
    ends = torch.tensor(table.ends, dtype=torch.float64)
    return interval_plot("Range of each output", "output", range(len(ends)), ends, ("Proved", "Attained"))


def bracket_plot(lower: float, upper: float, norm: str) -> Plot:
    ends = torch.tensor([[0, 0, lower, upper]], dtype=torch.float64)
    return interval_plot(f"{NORM_NAMES[norm]} Lipschitz constant", "", [""], ends, ("Bound", "Witness"))


def box_plot(lows: Tensor, highs: Tensor, point: Tensor | None) -> Plot:
    """The hull of a property's boxes, with any counterexample."""
    low, high = lows.flatten(1).amin(0), highs.flatten(1).amax(0)
    x = low * math.nan if point is None else point.flatten().double()
    labels = ("Range in the property", "Counterexample")[: 1 + (point is not None)]
    return interval_plot(
        "The property's inputs", "input", range(len(low)), torch.stack([low, x, x, high], 1), labels
    )


def interval_plot(
    title: str, axis: str, names: Sequence[object], ends: Tensor, labels: Sequence[str]
) -> Plot:
    """`labels` name the outer and the inner pair of each row's four `ends`."""
    title += f": the first {MOST_INTERVALS} of {len(ends):,}" * (len(ends) > MOST_INTERVALS)
    series = [Series(label, (), (), colour) for label, colour in zip(labels, (PROVED, FOUND), strict=False)]
    caption = "A bar that runs off the plot has no proved end." * bool(ends.isinf().any())
    shown = list(map(str, names[:MOST_INTERVALS]))
    return Plot("intervals", title, caption, axis, "", series, shown, cells=ends[:MOST_INTERVALS].cpu())


def accuracy_plot(curves: Sequence[Curve], norm: str) -> Plot:
    first = curves[0][0]
    pairs = [pair for brackets, *_ in curves for pair in brackets.pairs]
    # A few very robust samples must not squeeze all others against the axis.
    ends = sorted(attack if math.isfinite(attack) else proved for proved, attack in pairs) or [0.0]
    end = 1.15 * min(max(ends[len(ends) * 19 // 20], first.eps or 0) or 1, 1e300)
    grid = np.linspace(0, max(end, 1e-280), CURVE_POINTS)[1:]
    series = []
    for brackets, count, (proved_label, proved_colour), (attack_label, attack_colour) in curves:
        proved, attacks = np.sort(np.reshape(brackets.pairs, (-1, 2)), axis=0).T
        # Each step takes its worse end, so the proved curve never lies above the truth, nor the other below.
        certified = len(proved) - np.searchsorted(proved, [grid[0], *grid])
        unbroken = len(attacks) - np.searchsorted(attacks, [0, 0, *grid[:-1]], side="right")
        x = [0, *grid.tolist()]
        series += [
            Series(proved_label, x, (certified / count).tolist(), proved_colour),
            Series(attack_label, x, (unbroken / count).tolist(), attack_colour, dashed=True),
        ]
    labelled = all(brackets.labelled for brackets, *_ in curves)
    title = "Accuracy against radius" if labelled else "Share of samples against radius"
    truth = "robust accuracy" if labelled else "robust share"
    caption = f"The true {truth} lies between the certified curve and the attack's, dashed, above it."
    if first.eps is not None:
        caption += " The search aimed at eps, so more may be provable at other radii."
    x_label = f"{NORM_NAMES[norm]} radius"
    return Plot("accuracy", title, caption, x_label, "", series, eps=first.eps)
