"""The curves that a report plots, from stored certificates. `pictures` draws them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from certgsvd.analyses.lipschitz.growth import Layer
from certgsvd.reporting.claims import NORM_NAMES
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.outline import Plot, Series
from certgsvd.reporting.spectra import SLOPES, SpectrumTable
from certgsvd.reporting.stored import Stored

CURVE_POINTS = 400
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


def accuracy_plot(curves: Sequence[tuple[Stored, tuple[str, int], tuple[str, int]]]) -> Plot:
    """Each certificate comes with a label and a colour for its proved curve, and for its attack's."""
    first = curves[0][0]
    pairs = [pair for stored, *_ in curves for pair in stored.brackets.pairs]
    # A few very robust samples must not squeeze all others against the axis.
    ends = sorted(attack if math.isfinite(attack) else proved for proved, attack in pairs) or [0.0]
    end = 1.15 * min(max(ends[len(ends) * 19 // 20], first.eps or 0) or 1, 1e300)
    grid = np.linspace(0, max(end, 1e-280), CURVE_POINTS)[1:]
    series = []
    for stored, (proved_label, proved_colour), (attack_label, attack_colour) in curves:
        proved, attacks = np.sort(np.reshape(stored.brackets.pairs, (-1, 2)), axis=0).T
        # Each step takes its worse end, so the proved curve never lies above the truth, nor the other below.
        certified = len(proved) - np.searchsorted(proved, [grid[0], *grid])
        unbroken = len(attacks) - np.searchsorted(attacks, [0, 0, *grid[:-1]], side="right")
        x, count = [0, *grid.tolist()], len(stored.claim.samples)
        series += [
            Series(proved_label, x, (certified / count).tolist(), proved_colour),
            Series(attack_label, x, (unbroken / count).tolist(), attack_colour, dashed=True),
        ]
    labelled = all(stored.scope.labelled for stored, *_ in curves)
    title = "Accuracy against radius" if labelled else "Share of samples against radius"
    truth = "robust accuracy" if labelled else "robust share"
    caption = f"The true {truth} lies between the certified curve and the attack's, dashed, above it."
    if first.eps is not None:
        caption += " The search aimed at eps, so more may be provable at other radii."
    x_label = f"{NORM_NAMES[first.claim.norm]} radius"
    return Plot("accuracy", title, caption, x_label, "", series, eps=first.eps)
