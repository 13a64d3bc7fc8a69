"""Lowerings of the ATen ops that mask scores with −∞, or that stand between a mask and its softmax."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.graph.graph import Node
from certgsvd.frontends.builder import Value
from certgsvd.frontends.masks import add_bias, hide, is_masked, parts, softmax
from certgsvd.frontends.pytorch import activations, arithmetic, folding, movement
from certgsvd.frontends.pytorch.rule import Call, aten

INFINITE = "it works on scores that a mask has set to −inf; put the mask right before the softmax"


def lower(call: Call, arguments: dict[str, Any], plain: Callable[..., Any]) -> Any:
    """The op's result where its usual lowering, `plain`, may meet −∞."""
    if call.op in RULES and (result := RULES[call.op](call, plain, **arguments)) is not None:
        return result
    if any(map(is_masked, folding.leaves(arguments, Node))):
        call.builder.refuse(INFINITE)
    return plain(call, **arguments)


def _hides(constant: Any) -> bool:
    return isinstance(constant, Tensor | float) and bool((torch.as_tensor(constant) == -math.inf).any())


def _add(call: Call, plain: Any, input: Any, other: Any, alpha: float) -> Value | None:
    x, bias = (input, other) if isinstance(input, Node) else (other, input)
    if alpha != 1 or isinstance(bias, Node) or not (is_masked(x) or _hides(bias)):
        return None
    return add_bias(call.builder, x, torch.as_tensor(bias, dtype=torch.float64))


def _added_product(call: Call, plain: Any, input: Any, **rest: Any) -> Value | None:
    if not _hides(input) or rest["beta"] != 1:
        return None
    return add_bias(call.builder, plain(call, input=torch.zeros(()), **rest), input)


def _where(call: Call, plain: Any, condition: Tensor, input: Any, other: Any) -> Value | None:
    x, fill, keep = (input, other, condition) if isinstance(input, Node) else (other, input, ~condition)
    if not _hides(fill) or not (torch.as_tensor(fill) == -math.inf).all():
        return None
    return hide(call.builder, x, keep & torch.ones(torch.as_tensor(fill).shape, dtype=torch.bool))


def _masked_fill(call: Call, plain: Any, input: Any, mask: Tensor, value: Any) -> Value | None:
    return _where(call, plain, ~mask, input, value)


def _scaled(call: Call, plain: Any, input: Any, other: Any, **rest: Any) -> Value | None:
    if not is_masked(input) or isinstance(other, Node) or not (torch.as_tensor(other) > 0).all():
        return None
    scores, keep = parts(call.builder, input)
    return hide(call.builder, plain(call, input=scores, other=other, **rest), keep)


def _copied(call: Call, plain: Any, input: Any, **_: Any) -> Value | None:
    return input if is_masked(input) else None


def _reshaped(call: Call, plain: Any, input: Any, **rest: Any) -> Value | None:
    if not is_masked(input):
        return None
    scores, keep = parts(call.builder, input)
    scores = plain(call, input=scores, **rest)
    return hide(call.builder, scores, keep.reshape(scores.shape))


def _softmax(call: Call, plain: Any, input: Any, dim: int, **_: Any) -> Value | None:
    return softmax(call.builder, input, dim) if is_masked(input) else None


# Each returns None where no −∞ is involved, or where it cannot follow it.
RULES: dict[Any, Callable[..., Value | None]] = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _add),
    **dict.fromkeys(arithmetic.ADDED_PRODUCTS, _added_product),
    **dict.fromkeys(movement.CHOICES, _where),
    **dict.fromkeys(movement.FILLS, _masked_fill),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar), _scaled),
    **dict.fromkeys((*movement.COPIES, *movement.CASTS), _copied),
    **dict.fromkeys(movement.RESHAPES, _reshaped),
    **dict.fromkeys(activations.SOFTMAXES, _softmax),
}
