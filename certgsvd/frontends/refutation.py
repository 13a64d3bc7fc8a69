"""Tries to refute a user's rule by sampling and search. Passing is evidence, not a proof."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import custom
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.graph import Node
from certgsvd.core.graph.ops import Custom
from certgsvd.slope_ascent import SlopeAscent
from certgsvd.vectors import unit

SCALES = (1e-3, 0.1, 1.0, 3.0, 30.0, 1e3)
# The entries that one batch of pairs may hold, and the pairs for each scale.
ENTRIES, MOST_PAIRS = 2**17, 8
ASCENT_STEPS = 24
# Enough to come down to the steps that a hidden conversion to float32 leaves.
HALVINGS = 36


def refute(node: Node[Custom], in_float32: nn.Module | None) -> None:
    """Refuse the layer if it is no fixed function of one sample, or is seen to break its rule."""
    shape, generator = node.input_shapes[0], torch.Generator().manual_seed(0)
    copies = min(max(ENTRIES // (len(SCALES) * math.prod(shape)), 1), MOST_PAIRS)
    scales = torch.tensor(SCALES, dtype=torch.float64).repeat(copies).view(-1, *[1] * len(shape))
    centers, reaches = torch.randn(2, len(scales), *shape, generator=generator).double() * scales
    points = torch.cat([centers, torch.zeros_like(centers[:1])]).float().double()
    with torch.no_grad():
        _require_fixed_function(node, points)
        if in_float32 is not None:
            _require_accuracy(node, in_float32, points)
    _halve(node, centers - reaches, centers + reaches)
    _halve(node, *_ascend(node, centers, reaches / 16, scales))


def _require_fixed_function(node: Node[Custom], points: Tensor) -> None:
    first, again = custom.run(node, points), custom.run(node, points)
    if first.dtype != torch.float64:
        raise UnsupportedModel(node.name, f"it returns {first.dtype} for float64; keep the input's dtype")
    _require_finite(node, first)
    if not torch.equal(first, again):
        raise UnsupportedModel(
            node.name, "it is random or keeps state, so no rule can hold; remove that, or call .eval()"
        )
    alone = custom.run(replace(node, op=replace(node.op, batched=False)), points)
    if not (_rows(alone - first).abs().amax(1) <= 2 * _float64_error(node, points, first)).all():
        raise UnsupportedModel(node.name, "it mixes the samples of a batch; make it act on each sample alone")


def _require_finite(node: Node[Custom], y: Tensor) -> None:
    if not y.isfinite().all():
        raise UnsupportedModel(
            node.name, "it returns NaN or infinity for some inputs; a rule must hold for all of them"
        )


def _require_accuracy(node: Node[Custom], module: nn.Module, points: Tensor) -> None:
    wide = custom.run(node, points)
    narrow = custom.run(replace(node, op=replace(node.op, module=module)), points.float())
    error = float((_rows(narrow - wide).abs().amax(1) / custom.error_scale(node, points, wide)).max())
    if not error <= node.op.float32_error:
        raise UnsupportedModel(
            node.name,
            f"in float32 it errs by {error:.3g}, but its rule allows {node.op.float32_error:.3g}; "
            "register it with a larger float32_error=",
        )


@torch.enable_grad()
def _ascend(node: Node[Custom], centers: Tensor, reaches: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of steeper pairs of the same lengths, from those at centers ± reaches."""
    radii, ascent = _lengths(reaches).view_as(scales), SlopeAscent(centers, unit(reaches))
    for step in range(ASCENT_STEPS):
        x, v = ascent.points.detach().requires_grad_(), ascent.directions.detach().requires_grad_()
        rises = _checked_rises(node, x - radii * v, x + radii * v)
        in_x, in_v = torch.autograd.grad(rises.sum(), (x, v), materialize_grads=True)
        ascent.step(in_x, in_v, 8 * 0.85**step * radii)
    return ascent.points - radii * ascent.directions, ascent.points + radii * ascent.directions


@torch.no_grad()
def _halve(node: Node[Custom], first: Tensor, second: Tensor) -> None:
    """Keep the steeper half of each pair, which closes in on a jump that no gradient shows."""
    for _ in range(HALVINGS):
        middle = (first + second) / 2
        left, right = _checked_rises(node, torch.cat([first, middle]), torch.cat([middle, second])).chunk(2)
        keep_left = per_sample(left >= right, first)
        first, second = torch.where(keep_left, first, middle), torch.where(keep_left, middle, second)


def _checked_rises(node: Node[Custom], first: Tensor, second: Tensor) -> Tensor:
    """‖f(first) − f(second)‖ for each pair, unless one is steeper than the rule and rounding allow."""
    points = torch.cat([first, second])
    y = custom.value(node, points)
    _require_finite(node, y)
    rises, runs = _lengths(torch.sub(*y.chunk(2))), _lengths(first - second).detach()
    doubt = torch.add(*_float64_error(node, points, y).chunk(2)) * math.sqrt(node.size)
    slope = float(((rises - doubt).detach() / runs).nan_to_num(0).max())
    if slope > node.op.lipschitz * (1 + 1e-9):
        raise UnsupportedModel(
            node.name,
            f"its rule is false: it states a Lipschitz constant of {node.op.lipschitz:g}, but two inputs "
            f"show a slope of {slope:.7g}; raise lipschitz=, and check that the layer has no jump and "
            "converts nothing to float32",
        )
    return rises


def _float64_error(node: Node[Custom], x: Tensor, y: Tensor) -> Tensor:
    return custom.FLOAT64_SHARE * node.op.float32_error * custom.error_scale(node, x.detach(), y.detach())


def _rows(batch: Tensor) -> Tensor:
    return batch.reshape(len(batch), -1)


def _lengths(batch: Tensor) -> Tensor:
    return _rows(batch).norm(dim=1)
