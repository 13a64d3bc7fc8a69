"""Lines below and above each activation on an interval (lemmas `relu-lines` and `grid-lines`)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from certgsvd.core.graph import activations
from certgsvd.core.graph.ops import Activation
from certgsvd.core.rigor.rounding import TINY, divided, gamma

# Ties between two choices are common (a blank background, a zero bias). Leaning to one side keeps
# the choice, and so the bound, the same wherever the last bits of a sum differ.
LEAN = 2.0**-20

CELLS = 25
BENT_WITHIN = 8.0  # the curves are nearly straight beyond
BLOCK = 2**12


class Line(NamedTuple):
    slope: Tensor
    offset: Tensor


class Tilt(NamedTuple):
    """Another valid line for one side. A parameter t in [−1, 1] moves that side `share(t)` of the way."""

    lower: bool
    line: Line
    share: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Lines:
    """lower(z) ≤ φ(z) ≤ upper(z) on the interval, but for a few roundings of each offset."""

    lower: Line
    upper: Line
    tilts: tuple[Tilt, ...] = ()


def lines_of(op: Activation, low: Tensor, high: Tensor, tunable: bool = False) -> Lines:
    return LINE_RULES[op.kind](op, low, high, tunable)


def relu_passes(low: Tensor, high: Tensor) -> Tensor:
    """Where CROWN takes z, and not 0, as the line below a ReLU."""
    return high > -low * (1 + LEAN)


def _relu(op: Activation, low: Tensor, high: Tensor, tunable: bool) -> Lines:
    below, above, zero = (-low).relu(), high.relu(), low.new_zeros(()).expand_as(low)
    chord = above / (above + below + torch.finfo(low.dtype).tiny ** 0.5)
    upper = Line(chord, torch.maximum(chord * below, (1 - chord) * above))
    if not tunable:
        return Lines(Line(relu_passes(low, high).to(low.dtype), zero), upper)
    steepest = (high > 0).to(low.dtype)
    halfway = torch.where(low < 0, steepest / 2, steepest)
    # A negative share is valid too: the slope stays in [0, 1].
    return Lines(Line(halfway, zero), upper, (Tilt(True, Line(steepest, zero), torch.positive),))


def _rightwards(t: Tensor) -> Tensor:
    return torch.maximum(t, torch.zeros_like(t))


def _leftwards(t: Tensor) -> Tensor:
    return _rightwards(-t)


def _on_grid(
    bent: Callable[..., tuple[Tensor | float, Tensor | float]],
    cells: int,
    op: Activation,
    low: Tensor,
    high: Tensor,
    tunable: bool,
) -> Lines:
    """Lines for any curve, from its proved values at grid points and its proved slopes between them.

    The `cells` cover the stretch that `bent(*parameters)` gives, outside which it is straight, or nearly.
    """
    reach = 0.25 if cells > 1 else 0.499
    shares = (0.5, 0.5 - reach, 0.5 + reach) if tunable else (0.5,)
    pivots = torch.stack([low.new_full((), share) for share in shares]) - LEAN
    fresh, places = _distinct(low, high)
    columns = [
        tensor.expand_as(low).reshape(-1)[fresh].split(BLOCK) for tensor in (low, high, *op.parameters)
    ]
    blocks = []
    for start, stop, *parameters in zip(*columns, strict=True):
        points = _grid(start, stop, bent(*parameters), cells)
        blocks.append(_grid_lines(replace(op, parameters=tuple(parameters)), points, pivots))
    found = torch.cat(blocks, -1)[..., places].view(4, len(pivots), *low.shape)
    lower, upper = list(map(Line, found[0], found[1])), list(map(Line, found[2], found[3]))
    tilts = [
        Tilt(side is lower, line, share)
        for side in (lower, upper)
        for line, share in zip(side[1:], (_leftwards, _rightwards), strict=False)
    ]
    return Lines(lower[0], upper[0], tuple(tilts))


def _distinct(low: Tensor, high: Tensor) -> tuple[Tensor | slice, Tensor | slice]:
    """The flat entries that need lines of their own, and where each entry's lines are among those.

    The subproblems of one root share most of their ranges, so most can take the first sample's lines.
    """
    if low.ndim < 2 or len(low) < 2 or low.requires_grad or high.requires_grad:
        return slice(None), slice(None)
    own = ((low != low[:1]) | (high != high[:1])).flatten(1)
    own[0] = True
    places = own.flatten().cumsum(0).view_as(own) - 1
    return own.flatten(), places.where(own, places[:1]).flatten()


def _grid(low: Tensor, high: Tensor, bent: tuple[Tensor | float, Tensor | float], cells: int) -> Tensor:
    """Ascending points (cells + 3, entries), from low to high."""
    ends = (end if isinstance(end, Tensor) else low.new_full((), end) for end in bent)
    start, stop = (end.maximum(low).minimum(high) for end in ends)
    shares = divided(torch.arange(cells, dtype=low.dtype, device=low.device), cells)
    inner = start + (stop - start) * shares[:, None]
    return torch.cat([low[None], inner.minimum(stop), stop[None], high[None]])


def _grid_lines(op: Activation, points: Tensor, pivots: Tensor) -> Tensor:
    """The lower slopes and offsets, then the upper ones: (4, pivots, entries)."""
    least, most = activations.image(op, points, points)
    flattest, steepest = activations.slopes(op, points[:-1].detach(), points[1:].detach())
    touch = torch.lerp(points[0], points[-1], pivots[:, None])
    found = []
    for sign, values, falls, rises in ((1, least, flattest, steepest), (-1, -most, -steepest, -flattest)):
        slope = _hull_slope(points, values, touch).nan_to_num(0.0).clamp(falls.amin(0), rises.amax(0))
        found += [sign * slope, sign * _offset_below(points, values, falls, rises, slope)]
    return torch.stack(found)


def _hull_slope(points: Tensor, values: Tensor, touch: Tensor) -> Tensor:
    """About the slope of the lower convex hull at each touching point. Any slope would be sound."""
    with torch.no_grad():
        on_right = points > touch[:, None]
        left = right = torch.zeros_like(touch, dtype=torch.int64)
        for _ in range(2):
            right = _chords(points, values, left).masked_fill(~on_right, torch.inf).min(1).indices
            left = _chords(points, values, right).masked_fill(on_right, -torch.inf).max(1).indices
    run = points.gather(0, right) - points.gather(0, left)
    return (values.gather(0, right) - values.gather(0, left)) / torch.where(run > 0, run, 1.0)


def _chords(points: Tensor, values: Tensor, end: Tensor) -> Tensor:
    return (values - values.gather(0, end)[:, None]) / (points - points.gather(0, end)[:, None])


def _offset_below(
    points: Tensor, values: Tensor, flattest: Tensor, steepest: Tensor, slope: Tensor
) -> Tensor:
    """A lower bound on φ(z) − slope·z between the first point and the last."""
    gaps, widths = values - slope[:, None] * points, points.diff(dim=0)
    fall, rise = (slope[:, None] - flattest).relu(), (steepest - slope[:, None]).relu()
    weight = (rise / (fall + rise)).nan_to_num(0.0).detach()
    dip = widths * torch.maximum(weight * fall, (1 - weight) * rise)
    least = (weight * gaps[:, :-1] + (1 - weight) * gaps[:, 1:] - dip).amin(1)
    steep = torch.maximum(-flattest, steepest).amax(0) + slope.abs()
    size = values.abs().amax(0) + steep * torch.maximum(-points[0], points[-1])
    return least - (gamma(64) * size.detach() + TINY)


def _on_whole_grid(op: Activation, low: Tensor, high: Tensor, tunable: bool) -> Lines:
    return _on_grid(lambda *parameters: (-math.inf, math.inf), CELLS, op, low, high, tunable)


def _wave(op: Activation, low: Tensor, high: Tensor, tunable: bool) -> Lines:
    """Over two periods or more the lines are ±1, which a coarse grid would miss."""
    wide = high - low >= 4 * math.pi
    lines = _on_whole_grid(op, low.masked_fill(wide, 0), high.masked_fill(wide, 0), tunable)

    def level(line: Line, lower: bool) -> Line:
        return Line(line.slope.masked_fill(wide, 0), line.offset.masked_fill(wide, -1 if lower else 1))

    tilts = tuple(tilt._replace(line=level(tilt.line, tilt.lower)) for tilt in lines.tilts)
    return Lines(level(lines.lower, True), level(lines.upper, False), tilts)


LINE_RULES: dict[str, Callable[[Activation, Tensor, Tensor, bool], Lines]] = {
    "relu": _relu,
    "leaky_relu": partial(_on_grid, lambda slope: (0.0, 0.0), 0),
    "clamp": partial(_on_grid, lambda floor, ceiling: (floor, ceiling), 1),
    "elu": partial(_on_grid, lambda alpha: (-BENT_WITHIN, 0.0), CELLS),
    "hardswish": partial(_on_grid, lambda: (-3.0, 3.0), CELLS),
    **dict.fromkeys(activations.SMOOTH, partial(_on_grid, lambda: (-BENT_WITHIN, BENT_WITHIN), CELLS)),
    **dict.fromkeys(activations.WAVES, _wave),
    **dict.fromkeys(activations.LOCAL, _on_whole_grid),
}
