"""Lowerings of the ops that only move, copy or drop entries."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from onnx import TensorProto

from certgsvd.frontends import layers, moves
from certgsvd.frontends.builder import WITHOUT_INTEGERS, Value
from certgsvd.frontends.onnx.call import Call
from certgsvd.frontends.onnx.signature import FLOAT_TYPES

PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def identity(call: Call) -> Value:
    return call.x


def dropout(call: Call) -> Value:
    call.without_effect("seed")
    if call.setting("ratio", 1) != 0 and call.constant(2):
        call.refuse("it drops entries at random; export the model in eval mode")
    call.constant(2)
    return call.x


def cast(call: Call) -> Value:
    call.without_effect("saturate", "round_mode")  # They concern only 8-bit floats.
    if not (kind := TensorProto.DataType.Name(call.attribute("to"))).startswith(
        ("FLOAT", "BFLOAT", "DOUBLE")
    ):
        call.refuse(f"it converts to {kind.lower()}, which makes the model jump; {WITHOUT_INTEGERS}")
    if FLOAT_TYPES.get(call.attribute("to")) not in (torch.float32, torch.float64, call.signature.dtype):
        call.refuse("it rounds to a coarser type, which makes the model jump; export the model in float32")
    return call.x


def reshape(call: Call) -> Value:
    x, shape = call.x, call.setting("shape", 1)
    batch = call.signature.batch or 1
    # The graph is for one sample, so a fixed batch that is written into the shape comes out of it.
    if shape and shape[0] > 0 and shape[0] % batch == 0 and math.prod(shape) != x.size:
        shape[0] //= batch
    if not call.attribute("allowzero"):
        shape = [length or x.shape[axis] for axis, length in enumerate(shape)]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = x.size // -math.prod(shape)
    return call.builder.reshape(x, shape)


def flatten(call: Call) -> Value:
    x, axis = call.x, call.attribute("axis")
    axis = axis if axis == len(x.shape) else call.builder.axis(x, axis)
    return call.builder.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(call: Call) -> Value:
    axes = call.setting("axes", 1) or None
    return call.builder.reshape(call.x, _outline(call.x).squeeze(axes and tuple(axes)).shape)


def unsqueeze(call: Call) -> Value:
    return call.builder.reshape(call.x, np.expand_dims(_outline(call.x), call.setting("axes", 1)).shape)


def transpose(call: Call) -> Value:
    order = call.attribute("perm", range(len(call.x.shape))[::-1])
    return call.builder.rearrange(call.x, lambda positions: positions.permute(tuple(order)))


def expand(call: Call) -> Value:
    return call.builder.broadcast(call.x, call.setting("shape", 1))


def tile(call: Call) -> Value:
    repeats = call.setting("repeats", 1)
    call.builder.check_size([size * count for size, count in zip(call.x.shape, repeats, strict=True)])
    return call.builder.rearrange(call.x, lambda positions: positions.repeat(repeats))


def depth_to_space(call: Call) -> Value:
    (n, _, height, width), block = call.x.shape, call.attribute("blocksize")
    if call.choice("mode", ("DCR", "CRD"), default="DCR") == "DCR":
        blocks, order = (n, block, block, -1, height, width), (0, 3, 4, 1, 5, 2)
    else:
        blocks, order = (n, -1, block, block, height, width), (0, 1, 4, 2, 5, 3)
    return _regrouped(call, blocks, order, (n, -1, height * block, width * block))


def space_to_depth(call: Call) -> Value:
    (n, channels, height, width), block = call.x.shape, call.attribute("blocksize")
    is_dcr = call.choice("mode", ("DCR", "CRD"), default="DCR") == "DCR"
    blocks = (n, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if is_dcr else (0, 1, 3, 5, 2, 4)
    return _regrouped(call, blocks, order, (n, -1, height // block, width // block))


def concat(call: Call) -> Value:
    parts = [call.value(position) for position, part in enumerate(call.all_operands()) if part.size]
    return moves.concat(call.builder, parts, call.builder.axis(parts[0], call.attribute("axis")))


def split(call: Call) -> list[Value]:
    x, count = call.x, call.choice("num_outputs", [len(call.node.output)], default=len(call.node.output))
    axis = call.builder.axis(x, call.attribute("axis"))
    share = -(-x.shape[axis] // count)
    lengths = call.setting("split", 1) or [*[share] * (count - 1), x.shape[axis] - share * (count - 1)]
    if sum(lengths) != x.shape[axis] or len(lengths) != len(call.node.output):
        call.refuse(f"cannot split {x.shape} into parts of {lengths}; check --input-shape")
    return [_select(call, x, axis, torch.arange(*ends)) for ends in pairwise(accumulate(lengths, initial=0))]


def take_slice(call: Call) -> Value:
    x, starts, ends = call.x, call.setting("starts", 1), call.setting("ends", 2)
    axes, steps = call.setting("axes", 3, range(len(starts))), call.setting("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # Unlike Python, ONNX moves a start that lies before the first entry onto it in both directions.
        kept = range(size)[max(start, -size) : end : step]
        x = _select(call, x, axis, torch.tensor(kept, dtype=torch.int64))
    return x


def gather(call: Call) -> Value:
    indices = torch.tensor(call.constant(1), dtype=torch.int64)
    return _select(call, call.x, call.attribute("axis"), indices)


def pad(call: Call) -> Value:
    x, pads = call.x, call.setting("pads", 1)
    axes = call.setting("axes", 3, range(len(x.shape)))
    margins = [(0, 0)] * len(x.shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis] = (before, after)
    mode, fill = call.choice("mode", list(PAD_MODES)), np.asarray(call.setting("value", 2, 0.0)).item()
    return layers.pad(call.builder, x, margins, PAD_MODES[mode], fill)


def _outline(x: Value) -> np.ndarray:
    """An array of x's shape that takes no memory."""
    return np.broadcast_to(False, x.shape)


def _regrouped(call: Call, blocks: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Value:
    return call.builder.rearrange(call.x, lambda t: t.reshape(blocks).permute(*order).reshape(shape))


def _select(call: Call, x: Value, axis: int, indices: torch.Tensor) -> Value:
    axis = call.builder.axis(x, axis)
    call.builder.check_size((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    index: tuple[slice | torch.Tensor, ...] = (slice(None),) * axis + (indices,)
    return moves.rearrange(call.builder, x, lambda positions: positions[index])
