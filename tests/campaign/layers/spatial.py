"""Convolutions, pools and padding, along one to three axes."""

import itertools
import math
import warnings
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F

from tests.campaign import exact

PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
CORE_PADS = {"reflect": "reflection_pad", "edge": "replication_pad"}


def _windows(space, result, kernel, stride, dilation, before):
    """For each output and tap, the flat position that it reads, or −1 outside."""
    table = np.full((math.prod(result), math.prod(kernel)), -1)
    for (row, output), (column, tap) in itertools.product(
        enumerate(np.ndindex(*result)), enumerate(np.ndindex(*kernel))
    ):
        place = [
            o * s + t * d - b for o, s, t, d, b in zip(output, stride, tap, dilation, before, strict=True)
        ]
        if all(0 <= p < length for p, length in zip(place, space, strict=True)):
            table[row, column] = np.ravel_multi_index(place, space)
    return table


def _read(x, table, outside=0):
    """(channels, outputs, taps)."""
    flat = x.reshape(x.shape[1], -1)
    return np.concatenate([flat, np.full((len(flat), 1), outside, dtype=object)], 1)[:, table]


def _geometry(d, rank, most_kernel=3):
    return (
        np.array([d.between(1, most_kernel) for _ in range(rank)]),
        np.array([d.pick(1, 1, 2, d.pick(1, 3)) for _ in range(rank)]),
        np.array([d.pick(1, 1, 1, 2) for _ in range(rank)]),
    )


def _torch_pads(before, after):
    return [int(side) for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]


def conv(d, x, same=False):
    (channels, *space), rank = d.shape(x), len(d.shape(x)) - 1
    if not 1 <= rank <= 3:
        return None
    kernel, stride, dilation = _geometry(d, rank, 3 if rank < 3 else 2)
    groups = d.pick(1, 1, channels, 2 - channels % 2)
    width = channels if same else groups * d.between(1, max(3 // groups, 1))
    stride, reach = stride**0 if same else stride, (kernel - 1) * dilation
    mode = d.pick("NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
    total = (-(-np.array(space) // stride) - 1) * stride + reach + 1 - space
    if mode.startswith("SAME") and dilation.max() == 1 and total.min() >= 0:
        before = (total + (mode == "SAME_LOWER")) // 2
        after = total - before
    elif mode == "VALID" and not same:
        before = after = 0 * reach
    else:
        mode, before = "NOTSET", reach // 2 if same or d.chance(0.5) else d.rng.integers(0, 3, rank)
        after = reach - before if same else d.pick(before, d.rng.integers(0, 3, rank))
    result = (space + before + after - reach - 1) // stride + 1
    if result.min() < 1:
        return None
    table, gain = _windows(space, result, kernel, stride, dilation, before), d.gain(x)
    padding = {"pads": [*before.tolist(), *after.tolist()]} if mode == "NOTSET" else {"auto_pad": mode}
    stride, dilation = stride.tolist(), dilation.tolist()

    function, zeros = (F.conv1d, F.conv2d, F.conv3d)[rank - 1], [0] * rank

    def public(x, weight, bias=None):
        even = (before == after).all()
        x, margin = (x, before.tolist()) if even else (F.pad(x, _torch_pads(before, after)), 0)
        return function(x, weight, bias, stride, margin, dilation, groups)

    def core(x, weight, bias=None):
        x = torch.constant_pad_nd(x, _torch_pads(before, after))
        return torch.convolution(x, weight, bias, stride, zeros, dilation, False, zeros, groups)

    def by_name(x, weight, bias=None):
        # torch warns that uneven margins cost a copy.
        with warnings.catch_warnings(action="ignore"):
            return function(x, weight, bias, 1, "same", dilation, groups)

    in_torch = {"public": public, "core": core}
    if max(stride) == 1 and (before == reach // 2).all() and (before + after == reach).all():
        in_torch["same"] = by_name

    def exactly(x, weight, bias=None):
        columns = _read(x, table).transpose(0, 2, 1).reshape(groups, -1, len(table))
        y = exact.matmul(weight.reshape(groups, width // groups, -1), columns).reshape(width, -1)
        return (y if bias is None else y + bias[:, None]).reshape(1, width, *result)

    return d.add(
        f"Conv({kernel}, {stride}, {dilation}, {padding}, {groups})", [x],
        d.weight((width, channels // groups, *kernel), gain / 2),
        *[d.offset((width,), gain * d.size(x))][: d.chance(0.7)],
        torch=in_torch,
        onnx=lambda g, *operands: g(
            "Conv", *operands, strides=stride, dilations=dilation, group=groups, **padding
        ),
        exact=exactly,
    )  # fmt: skip


def conv_transpose(d, x):
    (channels, *space), rank = d.shape(x), len(d.shape(x)) - 1
    if not 1 <= rank <= 3:
        return None
    kernel, stride, dilation = _geometry(d, rank, 3 if rank < 3 else 2)
    groups, margin, extra = d.pick(1, channels), d.rng.integers(0, 2, rank), d.rng.integers(0, stride)
    result = (np.array(space) - 1) * stride + (kernel - 1) * dilation + 1 - 2 * margin + extra
    if result.min() < 1:
        return None
    width, gain = groups * d.between(1, 2 if groups == 1 else 1), d.gain(x)
    table = _windows(result, space, kernel, stride, dilation, margin)
    stride, dilation, margin, extra = (part.tolist() for part in (stride, dilation, margin, extra))
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]

    def exactly(x, weight, bias):
        taps = weight.reshape(groups, channels // groups, -1).transpose(0, 2, 1)
        terms = exact.matmul(taps, x.reshape(groups, channels // groups, -1)).reshape(width, -1, len(table))
        y = np.repeat(bias[:, None], math.prod(result) + 1, 1)
        for (source, tap), target in np.ndenumerate(table):
            y[:, target] += terms[:, tap, source]
        return y[:, :-1].reshape(1, width, *result)

    return d.add(
        f"ConvTranspose({kernel}, {stride}, {dilation}, {margin}, {extra}, {groups})", [x],
        d.weight((channels, width // groups, *kernel), gain), d.offset((width,), gain * d.size(x)),
        torch=lambda x, weight, bias: function(x, weight, bias, stride, margin, extra, groups, dilation),
        onnx=lambda g, *operands: g(
            "ConvTranspose", *operands,
            strides=stride, dilations=dilation, group=groups, pads=margin * 2, output_padding=extra,
        ),
        exact=exactly,
    )  # fmt: skip


def potential(d, x):
    """x − Kᵀ relu(Kx), with ‖K‖² on either side of the 2 up to which its constant is 1."""
    (channels, *space), rank = d.shape(x), len(d.shape(x)) - 1
    if not 1 <= rank <= 3:
        return None
    taps, margin, width = d.between(1, min(*space, 3)), d.between(0, 1), d.between(1, 2)
    result = np.array(space) + 2 * margin - taps + 1
    table = _windows(space, result, *([n] * rank for n in (taps, 1, 1, margin)))
    forward = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    back = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]

    def write(g, x, weight):
        pads = [margin] * 2 * rank
        return g("Sub", x, g("ConvTranspose", g("Relu", g("Conv", x, weight, pads=pads)), weight, pads=pads))

    def exactly(x, weight):
        matrix, columns = (
            weight.reshape(width, -1),
            _read(x, table).transpose(0, 2, 1).reshape(-1, len(table)),
        )
        terms = exact.matmul(matrix.T, exact.relu(exact.matmul(matrix, columns))).reshape(
            channels, -1, len(table)
        )
        y = np.concatenate([x.reshape(channels, -1), np.zeros((channels, 1), object)], 1)
        for (source, tap), target in np.ndenumerate(table):
            y[:, target] -= terms[:, tap, source]
        return y[:, :-1].reshape(x.shape)

    return d.add(
        f"Potential({taps}, {margin})", [x],
        d.weight((width, channels, *[taps] * rank), d.pick(0.5, 1) / math.sqrt(channels * taps**rank)),
        torch=lambda x, weight: x - back(forward(x, weight, padding=margin).relu(), weight, padding=margin),
        onnx=write, exact=exactly,
    )  # fmt: skip


def pool(d, x):
    (channels, *space), rank = d.shape(x), len(d.shape(x)) - 1
    op = d.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    if not 1 <= rank <= 3:
        return None
    kernel, stride, dilation = _geometry(d, rank)
    dilation = dilation if op == "MaxPool" else dilation**0
    margin = d.rng.integers(0, kernel // 2 + 1) * (op != "LpPool")
    ceil, count_pads = op != "LpPool" and d.chance(0.3), d.chance(0.5)
    room = space + 2 * margin - (kernel - 1) * dilation - 1
    result = (room + ceil * (stride - 1)) // stride + 1
    if room.min() < 0 or ((result - 1) * stride >= space + margin).any() or (kernel > space).any():
        return None
    table = _windows(space, result, kernel, stride, dilation, margin)
    padded = _windows(space + 2 * margin, result, kernel, stride, dilation, 0 * margin)
    if (table < 0).all(1).any() or (op == "AveragePool" and count_pads and (padded < 0).any()):
        return None  # runtimes disagree on these
    counts = exact.fractions(((padded if count_pads else table) >= 0).sum(1))
    kernel, stride, dilation, margin = (part.tolist() for part in (kernel, stride, dilation, margin))
    rounding, spelled = {"ceil_mode": 1} if ceil else {}, op == "LpPool" and d.chance(0.5)

    def max_pool(x, **options):
        return getattr(F, f"max_pool{rank}d")(x, kernel, stride, margin, dilation, ceil, **options)

    def write(g, x):
        windows = {"kernel_shape": kernel, "strides": stride, "pads": margin * 2}
        if not spelled:
            return g(op, x, **windows, **attributes)
        mean = g("AveragePool", g("Pow", x, 2), **windows)
        signed = g("Mul", g("Sign", mean), g("Relu", g("Abs", mean)))
        return g("Pow", g("Mul", signed, math.prod(kernel)), 0.5)

    in_torch, attributes, exactly = {
        "MaxPool": (
            {"values": max_pool, "with_indices": lambda x: max_pool(x, return_indices=True)[0]},
            rounding | ({"dilations": dilation} if max(dilation) > 1 else {}),
            lambda x: _read(x, table, x.min()).max(2),
        ),
        "AveragePool": (
            lambda x: getattr(F, f"avg_pool{rank}d")(x, kernel, stride, margin, ceil, count_pads),
            {"count_include_pad": int(count_pads), **rounding},
            lambda x: _read(x, table).sum(2) / counts,
        ),
        "LpPool": (
            lambda x: getattr(F, f"lp_pool{rank}d")(x, 2, kernel if rank > 1 else kernel[0], stride),
            {"p": 2},
            lambda x: exact.sqrt(_read(x * x, table).sum(2)),
        ),
    }[op]
    return d.add(
        f"{op}({kernel}, {stride}, {margin}, {attributes})", [x],
        torch=in_torch,
        onnx=write,
        exact=lambda x: exactly(x).reshape(1, channels, *result),
    )  # fmt: skip


def global_pool(d, x):
    rank = len(d.shape(x)) - 1
    if not 1 <= rank <= 3:
        return None
    op, axes = d.pick("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"), tuple(range(2, rank + 2))
    if op == "GlobalLpPool" and d.opset >= 22:
        return None  # onnxruntime has no kernel for it
    in_torch, exactly = {
        "GlobalMaxPool": (
            lambda x: getattr(F, f"adaptive_max_pool{rank}d")(x, 1),
            lambda x: x.max(axes, keepdims=True),
        ),
        "GlobalAveragePool": (
            lambda x: getattr(F, f"adaptive_avg_pool{rank}d")(x, 1),
            lambda x: exact.mean(x, axes),
        ),
        "GlobalLpPool": (
            lambda x: torch.linalg.vector_norm(x, dim=axes, keepdim=True),
            lambda x: exact.sqrt((x * x).sum(axes, keepdims=True)),
        ),
    }[op]
    return d.add(op, [x], torch=in_torch, onnx=lambda g, x: g(op, x), exact=exactly)


def pad(d, x):
    space, mode = np.array(d.shape(x)[1:]), d.pick(*list(PAD_MODES)[: 4 if d.opset >= 19 else 3])
    if not 1 <= len(space) <= 3:
        return None
    before, after = (d.rng.integers(0, np.minimum(space, 3)) for _ in range(2))
    fill = [float(d.offset((), d.size(x)))][: mode == "constant"]
    widths = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    filling = {"constant_values": Fraction(*fill)} if fill else {}
    pads = _torch_pads(before, after)
    in_torch = {"pad": lambda x: F.pad(x, pads, PAD_MODES[mode], *fill)}
    if mode in CORE_PADS:
        in_torch[CORE_PADS[mode]] = lambda x: getattr(torch.ops.aten, f"{CORE_PADS[mode]}{len(space)}d")(
            x, pads
        )
    return d.add(
        f"Pad({mode}, {before}, {after})", [x],
        torch=in_torch,
        onnx=lambda g, x: g("Pad", x, [0, 0, *before, 0, 0, *after], *fill, mode=mode),
        exact=lambda x: np.pad(x, widths, mode, **filling),
    )  # fmt: skip


LAYERS = (conv, conv, conv, conv, conv_transpose, potential, pool, pool, pool, pool, global_pool, pad, pad)
