"""Lowerings of convolutions and pools."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from certgsvd.frontends import layers, moves
from certgsvd.frontends.builder import Value
from certgsvd.frontends.onnx.call import Call

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
STRIDE_PAST_KERNEL = "runtimes disagree on auto_pad where the stride exceeds the kernel; write its pads out"


def conv(call: Call) -> Value:
    weight = _kernel(call)
    stride, dilation = _steps(call, weight.ndim - 2)
    margins = _margins(call, weight.shape[2:], stride, dilation)
    return layers.conv(
        call.builder, call.x, weight, call.optional_weight(2),
        stride=stride, dilation=dilation, margins=margins, groups=call.attribute("group"),
    )  # fmt: skip


def conv_transpose(call: Call) -> Value:
    weight, space = _kernel(call), call.x.shape[2:]
    stride, dilation = _steps(call, weight.ndim - 2)
    extra = call.attribute("output_padding", [0] * len(space))
    auto_pad, margins = call.choice("auto_pad", AUTO_PADS), _written_margins(call)
    wanted = call.attribute("output_shape")
    if wanted is None and auto_pad.startswith("SAME"):
        wanted = [size * step for size, step in zip(space, stride, strict=True)]
    if wanted is not None:
        axes = zip(space, stride, weight.shape[2:], dilation, extra, wanted, strict=True)
        totals = [
            (n - 1) * step + (taps - 1) * gap + 1 + more - out for n, step, taps, gap, more, out in axes
        ]
        if min(totals) < 0 and call.attribute("output_shape") is None:
            call.refuse(STRIDE_PAST_KERNEL)
        # Runtimes add the missing outputs at the end.
        margins = [_halves(total, auto_pad) if total >= 0 else (0, total) for total in totals]
    margins = [(before, after - more) for (before, after), more in zip(margins, extra, strict=True)]
    return layers.conv_transpose(
        call.builder, call.x, weight, call.optional_weight(2),
        stride=stride, dilation=dilation, margins=margins, groups=call.attribute("group"),
    )  # fmt: skip


def max_pool(call: Call) -> Value:
    call.without_effect("storage_order")
    return layers.max_pool(call.builder, call.x, _pool_windows(call)[0])


def average_pool(call: Call) -> Value:
    windows, margins = _pool_windows(call)
    if not call.attribute("count_include_pad"):
        return layers.average_pool(call.builder, call.x, windows)
    axes = zip(windows, call.x.shape[2:], margins, strict=True)
    if any((window >= size + after).any() for window, size, (_, after) in axes):
        # ONNX's reference counts the overhang of ceil_mode; onnxruntime and torch do not.
        if _is_dilated(call):
            call.refuse("runtimes disagree on the divisor of its last window; pad instead of using ceil_mode")
        call.builder.assume(
            "As in onnxruntime, an average does not count what ceil_mode adds past the padding."
        )
    return layers.average_pool(call.builder, call.x, windows, margins)


def global_max_pool(call: Call) -> Value:
    return layers.max_pool(call.builder, call.x, [torch.arange(size)[None] for size in call.x.shape[2:]])


def global_average_pool(call: Call) -> Value:
    return layers.reduce_sum(call.builder, call.x, range(2, len(call.x.shape)), keepdim=True, mean=True)


def l2_pool(call: Call) -> Value:
    call.choice("p", [2])
    windows, x = _pool_windows(call)[0], call.x
    call.builder.check_size([*x.shape[:2], *(length for window in windows for length in window.shape)])
    positions = moves.positions_of(x)
    for axis, window in enumerate(windows, 2):
        inside = (window >= 0) & (window < x.shape[axis])
        # The places in a window go last, and the axis then counts the windows.
        picked = positions.movedim(axis, -1)[..., window * inside] * inside
        positions = picked.movedim(-2, axis)
    rows = moves.take(call.builder, x, positions.flatten(len(x.shape)))
    return call.builder.reshape(call.builder.length(rows), rows.shape[:-1])


def global_l2_pool(call: Call) -> Value:
    call.choice("p", [2])
    builder, (samples, channels, *space) = call.builder, call.x.shape
    rows = builder.reshape(call.x, (samples, channels, math.prod(space)))
    return builder.reshape(builder.length(rows), (samples, channels, *[1] * len(space)))


def _kernel(call: Call) -> Tensor:
    weight = call.weight(1)
    taps = list(weight.shape[2:])
    if call.attribute("kernel_shape", taps) != taps or call.attribute("group") < 1:
        call.refuse("its kernel_shape or group contradicts its weight; export the model again")
    return weight


def _steps(call: Call, rank: int) -> tuple[list[int], list[int]]:
    if len(call.x.shape) != rank + 2:
        call.refuse(
            f"it needs a batch, channels and {rank} spatial axes, not {call.x.shape}; check --input-shape"
        )
    stride, dilation = (call.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    if min(stride + dilation) < 1:
        call.refuse("its strides and dilations must be positive; export the model again")
    return stride, dilation


def _is_dilated(call: Call) -> bool:
    return any(gap > 1 for gap in call.attribute("dilations", []))


def _written_margins(call: Call) -> layers.Margins:
    rank = len(call.x.shape) - 2
    pads = call.attribute("pads") or [0] * (2 * rank)
    if min(pads) < 0 or (any(pads) and call.attribute("auto_pad") != "NOTSET"):
        call.refuse("its pads are negative or contradict auto_pad; export the model again")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _margins(call: Call, kernel: Sequence[int], stride: list[int], dilation: list[int]) -> layers.Margins:
    auto_pad, written = call.choice("auto_pad", AUTO_PADS), _written_margins(call)
    if not auto_pad.startswith("SAME"):
        return written
    totals = [
        (size - 1) // step * step + (taps - 1) * gap + 1 - size
        for size, taps, step, gap in zip(call.x.shape[2:], kernel, stride, dilation, strict=True)
    ]
    # Where the windows leave that many entries over, onnxruntime starts inside the input, and others do not.
    if min(totals) < (-1 if auto_pad == "SAME_UPPER" else -2):
        call.refuse(STRIDE_PAST_KERNEL)
    return [_halves(max(total, 0), auto_pad) for total in totals]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def _pool_windows(call: Call) -> tuple[list[Tensor], layers.Margins]:
    kernel = call.attribute("kernel_shape")
    stride, dilation = _steps(call, len(kernel))
    margins, ceil_mode = _margins(call, kernel, stride, dilation), bool(call.attribute("ceil_mode"))
    if call.attribute("auto_pad").startswith("SAME") and _is_dilated(call):
        call.refuse("runtimes disagree on auto_pad in a dilated pool; write its pads out")
    axes = zip(call.x.shape[2:], kernel, stride, dilation, margins, strict=True)
    return [layers.sliding_windows(call.builder, *axis, ceil_mode) for axis in axes], margins
