"""Activations as data: each one's function, and proved slopes and values on an interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph import elementary
from certgsvd.core.graph.ops import Activation
from certgsvd.core.rigor.rounding import LIBM_ERROR, TINY, UNIT, divided, down, up

Interval = tuple[Tensor, Tensor]

# Past this, every smooth curve's slope is within 1e-25 of its limit.
SATURATION = 64.0


@dataclass(frozen=True)
class Turn:
    """A turning point: it lies within TURN_WIDTH of `at`, and `value` is on its outer side."""

    at: float
    value: float


TURN_WIDTH = 1e-9


@dataclass(frozen=True)
class Curve:
    """A continuous function of one variable. Each callable also takes the op's parameters.

    `slopes(low, high)` holds every secant slope between two points of [low, high], whose ends may
    be infinite. `image(low, high)` holds every value there. Both are proved, in float64.
    A *local* curve has `covers(low, high)`, and the two hold only where that is true.
    """

    function: Callable[..., Tensor]
    slopes: Callable[..., Interval]
    image: Callable[..., Interval]
    lemma: str
    covers: Callable[..., Tensor] | None = None


@dataclass(frozen=True)
class Smooth:
    """A twice differentiable curve, given by all the turns of its value and of its slope."""

    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]
    slope_range: tuple[float, float]
    slope_turns: tuple[Turn, ...]
    value_turns: tuple[Turn, ...] = ()

    def slopes(self, low: Tensor, high: Tensor) -> Interval:
        ends = [self.derivative(end.clamp(-SATURATION, SATURATION)) for end in (low, high)]
        least, most = torch.minimum(*ends) - LIBM_ERROR, torch.maximum(*ends) + LIBM_ERROR
        least, most = _with_turns(least, most, low, high, self.slope_turns)
        return least.clamp(*self.slope_range), most.clamp(*self.slope_range)

    def image(self, low: Tensor, high: Tensor) -> Interval:
        return _with_turns(*_between_ends(self.function, low, high), low, high, self.value_turns)


def _with_turns(least: Tensor, most: Tensor, low: Tensor, high: Tensor, turns: tuple[Turn, ...]) -> Interval:
    for turn in turns:
        inside = (low <= turn.at + TURN_WIDTH) & (high >= turn.at - TURN_WIDTH)
        least = torch.where(inside, least.clamp(max=turn.value), least)
        most = torch.where(inside, most.clamp(min=turn.value), most)
    return least, most


def _between_ends(function: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Interval:
    """The hull of the function's exact values, or its limits, at the two ends."""
    at_low, at_high = _value_at(function, low), _value_at(function, high)
    return torch.minimum(at_low[0], at_high[0]), torch.maximum(at_low[1], at_high[1])


def _value_at(function: Callable[[Tensor], Tensor], x: Tensor) -> Interval:
    # At the largest float a curve has reached its limit, or adding the error overflows to it.
    largest = torch.finfo(x.dtype).max
    value = function(x.clamp(-largest, largest))
    error = LIBM_ERROR * (value.abs() + x.abs().clamp(max=SATURATION)) + TINY
    return value - error, value + error


def _across_zero(low: Tensor, high: Tensor, left: Interval, right: Interval) -> Interval:
    """The hull of `left` where [low, high] reaches below 0 and of `right` where it reaches above."""
    only_right, only_left = low >= 0, high <= 0
    least = torch.where(only_left, left[0], torch.minimum(left[0], right[0]))
    most = torch.where(only_left, left[1], torch.maximum(left[1], right[1]))
    return torch.where(only_right, right[0], least), torch.where(only_right, right[1], most)


def _leaky_slopes(low: Tensor, high: Tensor, slope: Tensor) -> Interval:
    one = torch.ones_like(low)
    return _across_zero(low, high, (slope, slope), (one, one))


def _leaky_image(low: Tensor, high: Tensor, slope: Tensor) -> Interval:
    ends = [torch.where(slope == 0, 0.0, end.clamp(max=0) * slope) for end in (low, high)]
    left = down(torch.minimum(*ends)), up(torch.maximum(*ends))
    return _across_zero(low, high, left, (low.clamp(min=0), high.clamp(min=0)))


def _clamp_slopes(low: Tensor, high: Tensor, floor: Tensor, ceiling: Tensor) -> Interval:
    saturated = (high <= floor) | (low >= ceiling)
    linear = (low >= floor) & (high <= ceiling) & ~saturated
    return linear.to(low.dtype), (~saturated).to(low.dtype)


def _elu(x: Tensor, alpha: Tensor) -> Tensor:
    return torch.where(x > 0, x, alpha * x.clamp(max=0).expm1())


def _elu_slopes(low: Tensor, high: Tensor, alpha: Tensor) -> Interval:
    flattest = (low.clamp(max=0).exp() - LIBM_ERROR).clamp(min=0)
    steepest = (high.clamp(max=0).exp() + LIBM_ERROR).clamp(max=1)
    ends, one = (alpha * flattest, alpha * steepest), torch.ones_like(low)
    least = down(torch.minimum(*ends)).maximum(alpha.clamp(max=0))
    most = up(torch.maximum(*ends)).minimum(alpha.clamp(min=0))
    return _across_zero(low, high, (least, most), (one, one))


def _elu_image(low: Tensor, high: Tensor, alpha: Tensor) -> Interval:
    left = _between_ends(lambda x: _elu(x, alpha), low.clamp(max=0), high.clamp(max=0))
    return _across_zero(low, high, left, (low.clamp(min=0), high.clamp(min=0)))


def _hardswish(x: Tensor) -> Tensor:
    return x * divided((x + 3).clamp(0, 6), 6)


def _hardswish_slopes(low: Tensor, high: Tensor) -> Interval:
    least = (divided(low.clamp(-3, 3), 3) + 0.5 - 8 * UNIT).clamp(min=-0.5)
    most = (divided(high.clamp(-3, 3), 3) + 0.5 + 8 * UNIT).clamp(max=1.5)
    for slope, reaches, stays in ((0.0, low < -3, high <= -3), (1.0, high > 3, low >= 3)):
        least = torch.where(stays, slope, torch.where(reaches, least.clamp(max=slope), least))
        most = torch.where(stays, slope, torch.where(reaches, most.clamp(min=slope), most))
    return least, most


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(divided(-x, math.sqrt(2))) / 2


def _gelu_derivative(x: Tensor) -> Tensor:
    return _normal_cdf(x) + divided(x * (-x * x / 2).exp(), math.sqrt(2 * math.pi))


def _tanh_gate(x: Tensor) -> Tensor:
    return torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _gelu_tanh_derivative(x: Tensor) -> Tensor:
    inner_slope = math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return _tanh_gate(x) * (1 + x * inner_slope * _tanh_gate(-x))


def _softplus(x: Tensor) -> Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


def _mish_derivative(x: Tensor) -> Tensor:
    return _softplus(x).tanh() + x * x.sigmoid() / _softplus(x).cosh().square()


def _gated(
    gate: Callable[[Tensor], Tensor],
    derivative: Callable[[Tensor], Tensor],
    dip: Turn,
    peak: Turn,
    floor: Turn,
) -> Smooth:
    """x·gate(x), whose slope falls to a dip, rises to a peak and settles at 1."""
    return Smooth(lambda x: x * gate(x), derivative, (dip.value, peak.value), (dip, peak), (floor,))


SMOOTH: dict[str, Smooth] = {
    "tanh": Smooth(torch.tanh, lambda x: 1 / x.cosh().square(), (0.0, 1.0), (Turn(0.0, 1.0),)),
    "sigmoid": Smooth(torch.sigmoid, lambda x: x.sigmoid() * (-x).sigmoid(), (0.0, 0.25), (Turn(0.0, 0.25),)),
    "softplus": Smooth(_softplus, torch.sigmoid, (0.0, 1.0), ()),
    "gelu": _gated(
        _normal_cdf,
        _gelu_derivative,
        dip=Turn(-1.41421356237, -0.1289041452),
        peak=Turn(1.41421356237, 1.1289041452),
        floor=Turn(-0.75179152469, -0.1699712075),
    ),
    "gelu_tanh": _gated(
        _tanh_gate,
        _gelu_tanh_derivative,
        dip=Turn(-1.41850400879, -0.1289930687),
        peak=Turn(1.41850400879, 1.1289930687),
        floor=Turn(-0.75246142207, -0.1700407506),
    ),
    "silu": _gated(
        torch.sigmoid,
        lambda x: x.sigmoid() * (1 + x * (-x).sigmoid()),
        dip=Turn(-2.39935728052, -0.0998393202),
        peak=Turn(2.39935728052, 1.0998393202),
        floor=Turn(-1.27846454276, -0.2784645428),
    ),
    "mish": _gated(
        lambda x: _softplus(x).tanh(),
        _mish_derivative,
        dip=Turn(-2.25637639636, -0.1125261224),
        peak=Turn(1.49057117949, 1.0884981613),
        floor=Turn(-1.19243121452, -0.3088434131),
    ),
}

WAVES: dict[str, Curve] = {
    "sin": Curve(torch.sin, elementary.cos_image, elementary.sin_image, "wave-slopes"),
    "cos": Curve(torch.cos, elementary.cos_slopes, elementary.cos_image, "wave-slopes"),
}

LOCAL: dict[str, Curve] = {
    "exp": Curve(
        torch.exp, elementary.exp_image, elementary.exp_image, "local-slopes", elementary.exp_covers
    ),
    "log": Curve(
        torch.log, elementary.reciprocal_image, elementary.log_image, "local-slopes", elementary.log_covers
    ),
    "reciprocal": Curve(
        torch.reciprocal,
        elementary.reciprocal_slopes,
        elementary.reciprocal_image,
        "local-slopes",
        elementary.reciprocal_covers,
    ),
    "power": Curve(
        torch.pow, elementary.power_slopes, elementary.power_image, "local-slopes", elementary.power_covers
    ),
    "square": Curve(
        torch.square,
        elementary.square_slopes,
        elementary.square_image,
        "local-slopes",
        elementary.square_covers,
    ),
}

CURVES: dict[str, Curve] = {
    "relu": Curve(
        F.relu,
        lambda low, high: _leaky_slopes(low, high, torch.zeros_like(low)),
        lambda low, high: (low.clamp(min=0), high.clamp(min=0)),
        "piecewise-slopes",
    ),
    "leaky_relu": Curve(
        lambda x, slope: torch.where(x > 0, x, x * slope), _leaky_slopes, _leaky_image, "piecewise-slopes"
    ),
    "clamp": Curve(
        torch.clamp,
        _clamp_slopes,
        lambda low, high, floor, ceiling: (low.clamp(floor, ceiling), high.clamp(floor, ceiling)),
        "piecewise-slopes",
    ),
    "elu": Curve(_elu, _elu_slopes, _elu_image, "piecewise-slopes"),
    "hardswish": Curve(
        _hardswish,
        _hardswish_slopes,
        lambda low, high: _with_turns(
            *_between_ends(_hardswish, low, high), low, high, (Turn(-1.5, -0.375),)
        ),
        "piecewise-slopes",
    ),
    **{kind: Curve(s.function, s.slopes, s.image, "smooth-slopes") for kind, s in SMOOTH.items()},
    **WAVES,
    **LOCAL,
}


def activate(op: Activation, x: Tensor) -> Tensor:
    return CURVES[op.kind].function(x, *op.parameters)


def slopes(op: Activation, low: Tensor, high: Tensor) -> Interval:
    """(a, b) with a ≤ (f(x) − f(y))/(x − y) ≤ b for x ≠ y in [low, high]. A NaN end counts as infinite."""
    low = torch.where(low.isnan(), -math.inf, low)
    high = torch.where(high.isnan(), math.inf, high)
    curve = CURVES[op.kind]
    least, most = curve.slopes(low, high, *op.parameters)
    if curve.covers is None:
        return least, most
    covered = curve.covers(low, high, *op.parameters)
    return least.where(covered, -math.inf), most.where(covered, math.inf)


def image(op: Activation, low: Tensor, high: Tensor) -> Interval:
    """(a, b) with a ≤ f(x) ≤ b for x in [low, high], entry by entry; NaN at a NaN end or a pole."""
    curve = CURVES[op.kind]
    least, most = curve.image(low, high, *op.parameters)
    unknown = low.isnan() | high.isnan()
    if curve.covers is not None:
        unknown = unknown | ~curve.covers(low, high, *op.parameters)
    return torch.where(unknown, math.nan, least), torch.where(unknown, math.nan, most)
