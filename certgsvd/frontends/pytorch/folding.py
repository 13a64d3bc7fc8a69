"""Works out the parts of a program that do not depend on the values of its input."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from certgsvd.core.graph.graph import Node
from certgsvd.frontends.pytorch import movement
from certgsvd.frontends.pytorch.normalization import RANDOM
from certgsvd.frontends.pytorch.rule import Call, aten

UNINITIALISED = {aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default}

# These read only the shape of their first argument.
SHAPE_READERS = {
    aten.sym_size.int,
    aten.sym_numel.default,
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default, aten.empty_like.default),
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default, aten.new_empty.default),
    *(aten.fill.Scalar, aten.fill.Tensor, aten.zero.default),
}

EXACT = {
    *SHAPE_READERS,
    *UNINITIALISED,
    *(set(movement.RULES) - {*movement.CASTS, aten.type_as.default}),
    *(aten.zeros.default, aten.ones.default, aten.full.default, aten.scalar_tensor.default),
    *(aten.eye.default, aten.eye.m, aten.neg.default, aten.abs.default, aten.relu.default),
}


def leaves(structure: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """The objects of that kind in nested lists, tuples and dicts."""
    found: list[Any] = []
    map_aggregate(structure, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


def is_constant(call: Call) -> bool:
    read = call.args[1:] if call.op in SHAPE_READERS else call.args
    return not leaves((read, dict(call.kwargs)), Node)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def fold(call: Call) -> Any:
    """The op's result as the model itself works it out, in its own precision."""
    if is_random(call.op):
        call.builder.refuse(RANDOM)
    if call.args and isinstance(first := call.args[0], Node):
        result = call.rerun(torch.zeros(first.shape, dtype=call.dtype))
    else:
        result = call.rerun()
    if call.op in UNINITIALISED:
        return result.zero_()  # The import checks later that the model overwrites all of it.
    if _may_have_rounded(call, result):
        call.builder.assume(
            f"{call.builder.layer}: constants that the model works out on each run, such as parametrised "
            "weights, are taken as torch rounds them on this machine."
        )
    return result


def _may_have_rounded(call: Call, result: Any) -> bool:
    if call.op in EXACT or not any(tensor.is_floating_point() for tensor in leaves(result, Tensor)):
        return False
    return call.op not in movement.CASTS or not torch.equal(result.double(), call.args[0].double())
