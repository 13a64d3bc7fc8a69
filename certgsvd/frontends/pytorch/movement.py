"""Lowerings of ops that only move, copy or drop entries.

Most run torch's own op on a tensor of positions, so that each argument means what it means to torch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Node
from certgsvd.frontends import layers, moves, sorting
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pytorch.rule import Call, Operand, Rule, aten

Part = Value | Tensor


def _identity(call: Call, input: Value, **_: Any) -> Value:
    """Copies and casts. The walker has checked the result's dtype."""
    return input


def _type_as(call: Call, input: Part, other: Part) -> Part:
    if isinstance(input, Node):
        return input
    if not torch.equal(input.to(call.dtype).double(), input.double()):
        call.builder.assume(f"{call.builder.layer}: its constant is taken as rounded to {call.dtype}.")
    return input.to(call.dtype)


def _reshape(call: Call, input: Value, **_: Any) -> Value:
    return call.builder.reshape(input, call.rerun(torch.empty(input.shape, device="meta")).shape)


def _rearrange(call: Call, input: Value, **_: Any) -> Value:
    return moves.rearrange(call.builder, input, call.rerun)


def _split(call: Call, input: Value, **_: Any) -> list[Value]:
    pieces = call.rerun(torch.arange(input.size).reshape(input.shape))

    def taken(piece: Tensor) -> Value:
        return moves.rearrange(call.builder, input, lambda positions: positions.reshape(-1)[piece])

    return [taken(piece) for piece in pieces]


def _assemble(builder: Builder, parts: Sequence[Part], move: Callable[..., Tensor]) -> Part:
    """An op that takes each entry of its result from one of several tensors, computed or constant."""
    fixed = move(*(torch.zeros(p.shape).double() if isinstance(p, Node) else p.double() for p in parts))
    owners = move(*(torch.full(part.shape, number) for number, part in enumerate(parts)))
    used: list[Value] = []
    positions = []
    for number, part in enumerate(parts):
        if isinstance(part, Node) and (owners == number).any():
            positions.append(torch.arange(part.size).reshape(part.shape) + 1 + sum(x.size for x in used))
            used.append(builder.reshape(part, (part.size,)))
        else:
            positions.append(torch.zeros(part.shape, dtype=torch.int64))
    if not used:
        return fixed
    index = move(*positions)
    moved = builder.rearrange(
        builder.concat(used, 0), lambda flat: torch.cat([flat.new_zeros(1), flat])[index]
    )
    return builder.affine(moved, shift=fixed) if fixed.any() else moved


def _overwrite(call: Call, input: Part, src: Part, **_: Any) -> Part:
    result = _assemble(call.builder, (input, src), call.rerun)
    return result.to(call.dtype) if isinstance(result, Tensor) else result


def _where(call: Call, condition: Tensor, input: Operand, other: Operand) -> Part:
    sides = [x if isinstance(x, Node) else torch.as_tensor(x, dtype=torch.float64) for x in (input, other)]
    result = _assemble(call.builder, sides, lambda a, b: torch.where(condition, a, b))
    return result.to(call.dtype) if isinstance(result, Tensor) else result


def _masked_fill(call: Call, input: Value, mask: Tensor, value: Tensor | float) -> Part:
    return _where(call, mask, value, input)


def _cat(call: Call, tensors: Sequence[Part], dim: int) -> Part:
    computed = [part for part in tensors if isinstance(part, Node)]
    if len(computed) == len(tensors):
        return sorting.both_signs(call.builder, computed, dim) or moves.concat(call.builder, computed, dim)
    return _assemble(call.builder, tensors, lambda *parts: torch.cat(parts, dim))


def _stack(call: Call, tensors: Sequence[Part], dim: int) -> Part:
    shape = torch.empty(tensors[0].shape, device="meta").unsqueeze(dim).shape
    parts = [call.builder.reshape(p, shape) if isinstance(p, Node) else p.reshape(shape) for p in tensors]
    return _cat(call, parts, dim)


def _pad(call: Call, input: Value, pad: Sequence[int], mode: str, value: float | None = None) -> Value:
    margins = [(0, 0)] * (len(input.shape) - len(pad) // 2)
    margins += reversed(list(zip(pad[::2], pad[1::2], strict=True)))
    sizes = zip(input.shape, margins, strict=True)
    if mode == "circular" and any(max(margin) > size + min(*margin, 0) for size, margin in sizes):
        call.builder.refuse("it wraps more entries around than it keeps, which torch leaves unset; pad less")
    if mode != "constant" and min(pad) < 0:
        # Here torch reads entries that it also crops, unlike `layers.pad`.
        return _rearrange_floats(call, input)
    return layers.pad(call.builder, input, margins, mode, value or 0.0)


def _pad_in(mode: str) -> Rule:
    return Rule(lambda call, input, padding: _pad(call, input, padding, mode))


def _rearrange_floats(call: Call, input: Value, **_: Any) -> Value:
    """For ops that torch does not define on integers."""
    return call.builder.rearrange(input, lambda positions: call.rerun(positions.double()).long())


COPIES = (
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
)
CASTS = (aten._to_copy.default, aten.to.dtype, aten.to.device, aten.to.dtype_layout)
RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
)
REARRANGEMENTS = (
    aten.slice.Tensor,
    aten.select.int,
    aten.narrow.default,
    aten.index.Tensor,
    aten.index_select.default,
    aten.gather.default,
    aten.permute.default,
    aten.transpose.int,
    aten.t.default,
    aten.flip.default,
    aten.roll.default,
    aten.rot90.default,
    aten.expand.default,
    aten.repeat.default,
    aten.tile.default,
    aten.repeat_interleave.self_int,
    aten.diagonal.default,
    aten.tril.default,
    aten.triu.default,
    aten.unfold.default,
    aten.pixel_shuffle.default,
    aten.pixel_unshuffle.default,
    aten.channel_shuffle.default,
)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.unbind.int)
CHOICES = (aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther)
FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
# What functionalisation makes of a write into a view.
OVERWRITES = (
    aten.copy.default,
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
)

RULES: dict[Any, Rule] = {
    **dict.fromkeys((*COPIES, *CASTS), Rule(_identity)),
    aten.type_as.default: Rule(_type_as, ("input", "other")),
    **dict.fromkeys(RESHAPES, Rule(_reshape)),
    **dict.fromkeys(REARRANGEMENTS, Rule(_rearrange)),
    **dict.fromkeys(SPLITS, Rule(_split)),
    **dict.fromkeys(OVERWRITES, Rule(_overwrite, ("input", "src"))),
    **dict.fromkeys(
        (aten.cat.default, aten.concat.default, aten.concatenate.default), Rule(_cat, ("tensors",))
    ),
    aten.stack.default: Rule(_stack, ("tensors",)),
    **dict.fromkeys(CHOICES, Rule(_where, ("input", "other"))),
    **dict.fromkeys(FILLS, Rule(_masked_fill)),
    aten.im2col.default: Rule(_rearrange_floats),
    aten.pad.default: Rule(_pad),
    aten.constant_pad_nd.default: Rule(
        lambda call, input, pad, value: _pad(call, input, pad, "constant", value)
    ),
    **dict.fromkeys(
        (aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default),
        _pad_in("reflect"),
    ),
    **dict.fromkeys(
        (aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default),
        _pad_in("replicate"),
    ),
}
