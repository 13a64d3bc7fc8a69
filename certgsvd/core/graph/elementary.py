"""Values and slopes of sin, cos, exp, log, powers, squares and 1/x on an interval.

The first two follow lemma `wave-slopes`. The others follow `local-slopes`, and mean something only on an
interval that their `*_covers` accepts.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from certgsvd.core.rigor.rounding import LIBM_ERROR, TINY, UNIT, divided, down, up

Interval = tuple[Tensor, Tensor]

# Up to here, eˣ is far from overflowing float64.
LARGEST_EXPONENT = 700.0


def _wave(function: Callable[[Tensor], Tensor], crest: float, low: Tensor, high: Tensor) -> Interval:
    """The image under sin or cos, which is 1 after `crest` turns."""
    largest = torch.finfo(low.dtype).max
    ends = torch.stack(torch.broadcast_tensors(low, high)).clamp(-largest, largest)
    values, turns = function(ends), divided(ends.detach(), 2 * math.pi)
    error = LIBM_ERROR * values.abs() + 4 * UNIT * ends.abs() + TINY
    slack = 16 * UNIT * (turns.abs() + 1)
    first, last = turns[0] - slack[0], turns[1] + slack[1]
    top, bottom = ((last - place).floor() >= first - place for place in (crest, crest + 0.5))
    least, most = (values - error).amin(0).clamp(min=-1), (values + error).amax(0).clamp(max=1)
    return least.masked_fill(bottom, -1), most.masked_fill(top, 1)


def sin_image(low: Tensor, high: Tensor) -> Interval:
    return _wave(torch.sin, 0.25, low, high)


def cos_image(low: Tensor, high: Tensor) -> Interval:
    return _wave(torch.cos, 0.0, low, high)


def cos_slopes(low: Tensor, high: Tensor) -> Interval:
    return sin_image(-high, -low)


def _positive_hull(first: Tensor, second: Tensor) -> Interval:
    """Around two computed values of exp or of a power. One that overflowed is at least the largest float."""
    least = torch.minimum(first, second).clamp(max=torch.finfo(first.dtype).max)
    error = 4 * LIBM_ERROR
    return (least * (1 - error) - TINY).clamp(min=0), torch.maximum(first, second) * (1 + error) + TINY


def exp_covers(low: Tensor, high: Tensor) -> Tensor:
    return high <= LARGEST_EXPONENT


def exp_image(low: Tensor, high: Tensor) -> Interval:
    return _positive_hull(low.exp(), high.exp())


def log_covers(low: Tensor, high: Tensor) -> Tensor:
    return low > 0


def log_image(low: Tensor, high: Tensor) -> Interval:
    least, most = low.clamp(max=torch.finfo(low.dtype).max).log(), high.log()
    return least - (LIBM_ERROR * least.abs() + TINY), most + (LIBM_ERROR * most.abs() + TINY)


def reciprocal_covers(low: Tensor, high: Tensor) -> Tensor:
    return (low > 0) | (high < 0)


def reciprocal_image(low: Tensor, high: Tensor) -> Interval:
    return down(1 / high), up(1 / low)


def reciprocal_slopes(low: Tensor, high: Tensor) -> Interval:
    least, most = _positive_hull((1 / low).square(), (1 / high).square())
    return -most, -least


def power_covers(low: Tensor, high: Tensor, exponent: Tensor) -> Tensor:
    return (low > 0) | ((low == 0) & (exponent > 1))


def power_image(low: Tensor, high: Tensor, exponent: Tensor) -> Interval:
    return _positive_hull(low.pow(exponent), high.pow(exponent))


def power_slopes(low: Tensor, high: Tensor, exponent: Tensor) -> Interval:
    ends = [exponent * end for end in power_image(low, high, exponent - 1)]
    return down(torch.minimum(*ends)), up(torch.maximum(*ends))


def square_covers(low: Tensor, high: Tensor) -> Tensor:
    return low.isfinite() & high.isfinite()


def square_image(low: Tensor, high: Tensor) -> Interval:
    return _positive_hull(torch.maximum(low, -high).relu().square(), torch.maximum(-low, high).square())


def square_slopes(low: Tensor, high: Tensor) -> Interval:
    return down(2 * low), up(2 * high)
