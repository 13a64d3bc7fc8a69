"""Lowerings of convolutions and pools in one, two and three dimensions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from certgsvd.frontends import layers
from certgsvd.frontends.builder import Value
from certgsvd.frontends.pytorch.rule import Call, Rule, aten

Sizes = int | Sequence[int]


def _per_axis(sizes: Sizes, rank: int) -> list[int]:
    values = [sizes] if isinstance(sizes, int) else list(sizes)
    return values * rank if len(values) == 1 else values


def _batched(call: Call, x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    """torch also takes (C, *space) where the graph needs (N, C, *space)."""
    if len(x.shape) != rank + 1:
        return layer(x)
    result = layer(call.builder.reshape(x, (1, *x.shape)))
    return call.builder.reshape(result, result.shape[1:])


def _convolution(
    call: Call,
    input: Value,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    transposed: bool = False,
    output_padding: Sizes = 0,
) -> Value:
    rank = weight.ndim - 2
    gaps = _per_axis(dilation, rank)
    if isinstance(padding, str):
        spans = [gap * (taps - 1) for gap, taps in zip(gaps, weight.shape[2:], strict=True)]
        margins = {"same": [(s // 2, s - s // 2) for s in spans], "valid": [(0, 0)] * rank}[padding]
    else:
        extras = _per_axis(output_padding if transposed else 0, rank)
        margins = [(p, p - extra) for p, extra in zip(_per_axis(padding, rank), extras, strict=True)]
    layer = partial(
        layers.conv_transpose if transposed else layers.conv,
        call.builder,
        weight=weight,
        bias=bias,
        stride=_per_axis(stride, rank),
        dilation=gaps,
        margins=margins,
        groups=groups,
    )
    return _batched(call, input, rank, layer)


def _windows(
    call: Call,
    x: Value,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Tensor]:
    settings = (_per_axis(sizes, rank) for sizes in (kernel_size, stride or kernel_size, dilation, padding))
    return [
        layers.sliding_windows(call.builder, size, taps, step, gap, (margin, margin), ceil_mode)
        for size, taps, step, gap, margin in zip(x.shape[-rank:], *settings, strict=True)
    ]


def _adaptive_windows(x: Value, rank: int, output_size: Sizes) -> list[Tensor]:
    counts = _per_axis(output_size, rank)
    return [layers.adaptive_windows(size, count) for size, count in zip(x.shape[-rank:], counts, strict=True)]


def _max_pool(
    rank: int,
    call: Call,
    input: Value,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Value:
    windows = _windows(call, input, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return _batched(call, input, rank, lambda x: layers.max_pool(call.builder, x, windows))


def _max_pool_with_indices(rank: int, call: Call, **arguments: Any) -> list[Value]:
    return [_max_pool(rank, call, **arguments)]


def _adaptive_max_pool(rank: int, call: Call, input: Value, output_size: Sizes) -> list[Value]:
    windows = _adaptive_windows(input, rank, output_size)
    return [_batched(call, input, rank, lambda x: layers.max_pool(call.builder, x, windows))]


def _average_pool(
    rank: int,
    call: Call,
    input: Value,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Value:
    windows = _windows(call, input, rank, kernel_size, stride, padding, 1, ceil_mode)
    counted = [(margin, margin) for margin in _per_axis(padding, rank)] if count_include_pad else None
    return _batched(
        call, input, rank, lambda x: layers.average_pool(call.builder, x, windows, counted, divisor_override)
    )


def _adaptive_average_pool(rank: int, call: Call, input: Value, output_size: Sizes) -> Value:
    windows = _adaptive_windows(input, rank, output_size)
    return _batched(call, input, rank, lambda x: layers.average_pool(call.builder, x, windows))


def _by_rank(lower: Callable[..., Any], *ops: Any, first_rank: int = 1) -> dict[Any, Rule]:
    return {op.default: Rule(partial(lower, rank)) for rank, op in enumerate(ops, first_rank)}


RULES: dict[Any, Rule] = {
    **dict.fromkeys(
        (
            aten.convolution.default,
            *(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
            *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
        ),
        Rule(_convolution),
    ),
    **dict.fromkeys(
        (aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input),
        Rule(partial(_convolution, transposed=True)),
    ),
    **_by_rank(_max_pool, aten.max_pool1d, aten.max_pool2d, aten.max_pool3d),
    **_by_rank(
        _max_pool_with_indices,
        aten.max_pool1d_with_indices,
        aten.max_pool2d_with_indices,
        aten.max_pool3d_with_indices,
    ),
    **_by_rank(
        _adaptive_max_pool, aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d
    ),
    **_by_rank(_average_pool, aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d),
    **_by_rank(
        _adaptive_average_pool, aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d
    ),
    **_by_rank(_adaptive_average_pool, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d, first_rank=2),
}
