"""Layers that both front ends meet, lowered exactly to the graph's few ops."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import ops
from certgsvd.frontends.builder import Builder, Value

# What precedes and what follows, for each axis.
Margins = Sequence[tuple[int, int]]
# An input mean or standard deviation: one value, or one for each channel.
Statistics = Sequence[float] | float | None

NUMPY_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(builder: Builder, x: Value, margins: Margins, mode: str = "constant", fill: float = 0.0) -> Value:
    """Pad every axis, in one of NUMPY_PAD_MODES. A negative margin crops first."""
    sizes = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    builder.check_size(sizes)
    if any(max(-a, 0) + max(-b, 0) > size for size, (a, b) in zip(x.shape, margins, strict=True)):
        builder.refuse(f"it crops more than there is of {x.shape}; check --input-shape")
    kept = tuple(slice(max(-a, 0), size - max(-b, 0)) for size, (a, b) in zip(x.shape, margins, strict=True))
    added = [(max(before, 0), max(after, 0)) for before, after in margins]

    def move(positions: Tensor) -> Tensor:
        return torch.from_numpy(np.pad(positions[kept].numpy(), added, NUMPY_PAD_MODES[mode]))  # type: ignore[call-overload]

    padded = builder.rearrange(x, move)
    if mode == "constant" and fill != 0:
        border = move(torch.ones(x.shape, dtype=torch.int64)) == 0
        return builder.affine(padded, shift=torch.where(border, torch.tensor(fill, dtype=torch.float64), 0.0))
    if added == list(map(tuple, margins)) and not any(map(sum, added[:2])) and padded.size > x.size:
        builder.paddings[padded.index] = (x, added[2:], mode)
    return padded


def conv(
    builder: Builder,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stride: Sequence[int],
    dilation: Sequence[int],
    margins: Margins,
    groups: int,
) -> Value:
    """A zero-padded convolution of (N, C, *space). For other padding modes, call `pad` first."""
    _require_spatial(builder, x, weight.ndim - 2)
    space = [
        (size + sum(margin) - (taps - 1) * gap - 1) // step + 1
        for size, margin, taps, gap, step in zip(
            x.shape[2:], margins, weight.shape[2:], dilation, stride, strict=True
        )
    ]
    builder.check_size([*x.shape[:2], *(n + sum(m) for n, m in zip(x.shape[2:], margins, strict=True))])
    before, circular = [margin[0] for margin in margins], False
    if x.index in builder.paddings:
        source, added, mode = builder.paddings[x.index]
        circular = mode == "circular" and not any(map(any, margins))
        circular &= all(n * s == size for n, s, size in zip(space, stride, source.shape[2:], strict=True))
        if circular or (mode == "constant" and min(map(min, margins)) >= 0):
            x, before = source, [own + more for own, (more, _) in zip(before, added, strict=True)]
    op = ops.Conv(weight, bias, tuple(stride), tuple(dilation), tuple(before), groups, circular)
    return builder.convolution(x, op, space)


def conv_transpose(
    builder: Builder,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stride: Sequence[int],
    dilation: Sequence[int],
    margins: Margins,
    groups: int,
) -> Value:
    """`margins` are cropped from the full result: subtract any output padding from the second."""
    _require_spatial(builder, x, weight.ndim - 2)
    space = [
        (size - 1) * step + (taps - 1) * gap + 1 - sum(margin)
        for size, margin, taps, gap, step in zip(
            x.shape[2:], margins, weight.shape[2:], dilation, stride, strict=True
        )
    ]
    builder.check_size([weight.shape[1] * groups, *(n + sum(m) for n, m in zip(space, margins, strict=True))])
    before = tuple(margin[0] for margin in margins)
    return builder.convolution(
        x, ops.ConvTranspose(weight, bias, tuple(stride), tuple(dilation), before, groups), space
    )


def sliding_windows(
    builder: Builder,
    size: int,
    taps: int,
    stride: int,
    dilation: int,
    margin: tuple[int, int],
    ceil_mode: bool,
) -> Tensor:
    """The positions that each window covers along one axis, some of them outside [0, size)."""
    room = size + sum(margin) - (taps - 1) * dilation - 1
    count = (-(-room // stride) if ceil_mode else room // stride) + 1
    if ceil_mode and (count - 1) * stride >= size + margin[0]:
        count -= 1
    builder.check_size((count, taps))
    return torch.arange(count)[:, None] * stride + torch.arange(taps) * dilation - margin[0]


def adaptive_windows(size: int, count: int) -> Tensor:
    """The windows of torch's adaptive pools along one axis; −1 fills up the shorter ones."""
    starts = torch.arange(count) * size // count
    stops = -(-torch.arange(1, count + 1) * size // count)
    positions = starts[:, None] + torch.arange(int((stops - starts).max()))
    return torch.where(positions < stops[:, None], positions, -1)


def max_pool(builder: Builder, x: Value, windows: Sequence[Tensor]) -> Value:
    """The maximum of (N, C, *space) over the product of each spatial axis's windows."""
    _require_spatial(builder, x, len(windows))
    builder.check_size([*x.shape[:2], *(length for window in windows for length in window.shape)])
    flat = torch.zeros(1, 1, dtype=torch.int64)
    for size, window in zip(x.shape[2:], windows, strict=True):
        inside = (window >= 0) & (window < size)
        if not inside.any(1).all():
            builder.refuse("one of its windows holds only padding; use less padding")
        own = torch.where(inside, window, -1).amax(1, keepdim=True)
        product = flat[:, None, :, None] * size + torch.where(inside, window, own)[None, :, None, :]
        flat = product.flatten(2).flatten(0, 1)
    return builder.max_over(x, flat, [len(window) for window in windows])


def average_pool(
    builder: Builder,
    x: Value,
    windows: Sequence[Tensor],
    counted_margins: Margins | None = None,
    divisor: float | None = None,
) -> Value:
    """The mean over each window. Padding within `counted_margins` counts towards the divisor."""
    _require_spatial(builder, x, len(windows))
    terms = math.prod(window.shape[1] for window in windows)
    counts = torch.ones((), dtype=torch.float64)
    for axis, window in enumerate(windows, 2):
        size, (before, after) = x.shape[axis], counted_margins[axis - 2] if counted_margins else (0, 0)
        builder.check_size((len(window), size))
        inside = ((window >= 0) & (window < size)).double()
        sums = inside.new_zeros(len(window), size).scatter_add(1, window.clamp(0, size - 1), inside)
        x = builder.dense(x, sums, axis=axis, executed_terms=terms)
        count = ((window >= -before) & (window < size + after)).sum(1)
        counts = counts[..., None] * (count[:1] if (count == count[0]).all() else count)
    return builder.affine(x, divisor=counts if divisor is None else divisor)


def reduce_sum(builder: Builder, x: Value, axes: Sequence[int], keepdim: bool, mean: bool = False) -> Value:
    reduced = builder.axes(x, axes)
    terms = math.prod(x.shape[axis] for axis in reduced)
    for axis in reduced:
        x = builder.dense(x, torch.ones(1, x.shape[axis]), axis=axis, executed_terms=terms)
    if mean:
        x = builder.affine(x, divisor=float(terms))
    return x if keepdim else builder.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in reduced])


def per_channel(builder: Builder, x: Value, constant: Tensor | None, default: float) -> Tensor | float:
    """One value for each channel, shaped to broadcast over (N, C, ...)."""
    if constant is None:
        return default
    if len(x.shape) < 2 or constant.numel() != x.shape[1]:
        builder.refuse(f"its {constant.numel()} channels do not fit {x.shape}; check --input-shape")
    return constant.reshape(-1, *[1] * (len(x.shape) - 2))


def batch_norm(
    builder: Builder,
    x: Value,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Value:
    center, divisor, scale, shift = (
        per_channel(builder, x, constant, default)
        for constant, default in ((mean, 0.0), (var, 1.0), (weight, 1.0), (bias, 0.0))
    )
    return builder.affine(x, center=center, scale=scale, divisor=divisor, shift=shift, eps=eps)


def layer_norm(
    builder: Builder,
    x: Value,
    first_axis: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool = True,
) -> Value:
    """LayerNorm over the axes from `first_axis` on; RMSNorm if not `centered`."""
    first_axis = builder.axis(x, first_axis)
    rows = builder.reshape(x, (*x.shape[:first_axis], math.prod(x.shape[first_axis:])))
    x = builder.reshape(builder.normalize(rows, eps, centered), x.shape)
    if weight is None and bias is None:
        return x
    return builder.affine(x, scale=1.0 if weight is None else weight, shift=0.0 if bias is None else bias)


def group_norm(
    builder: Builder, x: Value, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Value:
    """GroupNorm with a weight and a bias per channel; InstanceNorm has a group for each channel."""
    if len(x.shape) < 2 or x.shape[1] % groups:
        builder.refuse(f"its {groups} groups do not fit {x.shape}; check --input-shape")
    rows = builder.reshape(x, (x.shape[0], groups, x.size // x.shape[0] // groups))
    x = builder.reshape(builder.normalize(rows, eps, centered=True), x.shape)
    return builder.affine(
        x, scale=per_channel(builder, x, weight, 1.0), shift=per_channel(builder, x, bias, 0.0)
    )


def celu(builder: Builder, x: Value, alpha: float) -> Value:
    if not alpha > 0:
        builder.refuse(f"with alpha = {alpha} its slope has no bound; give it a positive alpha")
    return builder.affine(builder.activation(builder.affine(x, divisor=alpha), "elu", 1.0), scale=alpha)


def as_floats(values: Statistics) -> tuple[float, ...] | None:
    return None if values is None else tuple(map(float, np.ravel(values)))


def normalize_input(builder: Builder, mean: Statistics, std: Statistics) -> Value:
    """The model's input as a batch of one, after --mean and --std: one value, or one per channel."""
    builder.layer = "normalization"
    x = builder.reshape(builder.input, (1, *builder.input.shape))
    if mean is None and std is None:
        return x
    center, divisor = normalizing_constants(mean, std, x.shape[1:])
    if not (divisor > 0).all():
        builder.refuse("--std must be positive")
    return builder.affine(x, center=center, divisor=divisor)


def normalizing_constants(mean: Statistics, std: Statistics, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """In float64, shaped to broadcast against a sample.

    The channels are the first axis if that has as many entries, or else the last if no other axis has.
    """
    center, divisor = (
        torch.tensor([default] if values is None else as_floats(values), dtype=torch.float64)
        for values, default in ((mean, 0.0), (std, 1.0))
    )
    counts = {len(center), len(divisor)} - {1}
    if counts <= set(shape[:1]):
        trailing = [1] * (len(shape) - 1)
        return center.view(-1, *trailing), divisor.view(-1, *trailing)
    if counts != set(shape[-1:]) or shape[-1] in shape[:-1]:
        raise UnsupportedModel(
            "normalization",
            f"--mean and --std need one value, or one for each entry of the first axis of {tuple(shape)}, or "
            "of its last if no other is as long",
        )
    return center, divisor


def _require_spatial(builder: Builder, x: Value, rank: int) -> None:
    if not 1 <= rank <= 3 or len(x.shape) != rank + 2:
        builder.refuse(
            f"it needs a batch, channels and {rank} (at most 3) spatial axes, not {x.shape}; "
            "check --input-shape"
        )
