"""Layers that give an image another size: resizing, adaptive pools and pixel shuffles."""

from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F

from tests.campaign import exact

LINEAR_MODES = ("linear", "bilinear", "trilinear")


def _interpolation(old, new, transform):
    matrix = exact.fractions(np.zeros((old, new)))
    for output in range(new):
        place = {
            "asymmetric": output * old // new,
            "half_pixel": Fraction((2 * output + 1) * old - new, 2 * new),
            "align_corners": Fraction(output * (old - 1), max(new - 1, 1)),
        }[transform]
        left, share = divmod(min(max(place, 0), old - 1), 1)
        matrix[left, output] += 1 - share
        matrix[min(left + 1, old - 1), output] += share
    return matrix


def _interpolated(x, result, transform):
    for axis, new in enumerate(result, 2):
        matrix = _interpolation(x.shape[axis], new, transform)
        x = exact.matmul(x.swapaxes(axis, -1), matrix).swapaxes(axis, -1)
    return x


def _write_sizes(g, x, sizes, **attributes):
    sizes = g("Concat", g("Slice", g("Shape", x), [0], [1]), sizes, axis=0)
    unused = "" if g.opset >= 13 else np.zeros(0, np.float32)
    return g("Resize", x, unused, unused, sizes, **attributes)


def resize(d, x):
    (channels, *space), transform = d.shape(x), d.pick("half_pixel", "align_corners")
    if not 1 <= len(space) <= 3:
        return None
    result = [d.between(2, 6 if len(space) < 3 else 3) for _ in space]
    mode, corners = LINEAR_MODES[len(space) - 1], transform == "align_corners"

    def write(g, x):
        # onnxruntime interpolates along the last two of four axes, or the last three of five.
        extra = [1] * (len(space) == 1)
        x = g("Reshape", x, [-1, channels, *extra, *space]) if extra else x
        sizes = [channels, *extra, *result]
        y = _write_sizes(g, x, sizes, mode="linear", coordinate_transformation_mode=transform)
        return g("Reshape", y, [-1, channels, *result]) if extra else y

    return d.add(
        f"Resize({result}, {transform})", [x],
        torch=lambda x: F.interpolate(x, result, mode=mode, align_corners=corners),
        onnx=write, exact=lambda x: _interpolated(x, result, transform),
    )  # fmt: skip


def enlarge(d, x):
    """By whole factors, at which every rule for the nearest entry agrees."""
    channels, *space = d.shape(x)
    if not 1 <= len(space) <= 3:
        return None
    factors = [d.pick(1, 2, 2, 3) for _ in space]
    result = [length * factor for length, factor in zip(space, factors, strict=True)]

    def write(g, x):
        if g.opset < 11:
            return g("Upsample" if g.opset < 10 else "Resize", x, np.array([1, 1, *factors], np.float32))
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _write_sizes(g, x, [channels, *result], **rounding)

    return d.add(
        f"Enlarge({factors})", [x],
        torch={
            "nearest": lambda x: F.interpolate(x, result),
            "nearest-exact": lambda x: F.interpolate(x, scale_factor=factors, mode="nearest-exact"),
        },
        onnx=write, exact=lambda x: _interpolated(x, result, "asymmetric"),
    )  # fmt: skip


def adaptive_pool(d, x):
    space, kind = d.shape(x)[1:], d.pick("max", "avg", "avg")
    if not 1 <= len(space) <= 3:
        return None
    result = [d.between(1, min(length, 3)) for length in space]
    spans = [
        [(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]
        for old, new in zip(space, result, strict=True)
    ]
    name, op = f"adaptive_{kind}_pool{len(space)}d", "ReduceMax" if kind == "max" else "ReduceMean"
    in_torch = {name: lambda x: getattr(F, name)(x, result)}
    if kind == "avg" and len(space) > 1:
        in_torch["core"] = lambda x: getattr(torch.ops.aten, f"_{name}")(x, result)

    def write(g, x):
        for axis, own in enumerate(spans, 2):
            parts = [g.with_axes(op, g("Slice", x, [a], [b], [axis]), [axis], 18) for a, b in own]
            x = g("Concat", *parts, axis=axis)
        return x

    def exactly(x):
        for axis, own in enumerate(spans, 2):
            parts = [x.take(range(*span), axis) for span in own]
            pooled = [p.max(axis, keepdims=True) if kind == "max" else exact.mean(p, axis) for p in parts]
            x = np.concatenate(pooled, axis)
        return x

    return d.add(f"AdaptivePool({kind}, {result})", [x], torch=in_torch, onnx=write, exact=exactly)


def depth_to_space(d, x):
    if len(d.shape(x)) != 3 or d.shape(x)[0] % 4:
        return None
    channels, height, width = d.shape(x)
    result, mode = (1, channels // 4, 2 * height, 2 * width), {"mode": "CRD"} if channels > 4 else {}
    return d.add(
        "DepthToSpace", [x],
        torch=lambda x: F.pixel_shuffle(x, 2),
        onnx=lambda g, x: g("DepthToSpace", x, blocksize=2, **mode),
        exact=lambda x: x.reshape(-1, 2, 2, height, width).transpose(0, 3, 1, 4, 2).reshape(result),
    )  # fmt: skip


def space_to_depth(d, x):
    if len(d.shape(x)) != 3 or d.shape(x)[1] % 2 or d.shape(x)[2] % 2:
        return None
    channels, height, width = d.shape(x)[0], d.shape(x)[1] // 2, d.shape(x)[2] // 2
    result = 1, 4 * channels, height, width
    return d.add(
        "SpaceToDepth", [x],
        # ONNX orders the new channels by their place in the block first, torch by the old channel.
        torch=lambda x: F.channel_shuffle(F.pixel_unshuffle(x, 2), channels),
        onnx=lambda g, x: g("SpaceToDepth", x, blocksize=2),
        exact=lambda x: x.reshape(-1, height, 2, width, 2).transpose(2, 4, 0, 1, 3).reshape(result),
    )  # fmt: skip


LAYERS = (resize, enlarge, enlarge, adaptive_pool, adaptive_pool, depth_to_space, space_to_depth)
