"""Rules that users register for layers of their own, and the node that such a layer becomes."""

import copy
import decimal
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from certgsvd.calls import public
from certgsvd.core.certificate.digest import digest
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph import custom, ops
from certgsvd.core.graph.graph import Graph
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.differenced import run_differenced
from certgsvd.frontends.refutation import refute

MOST_FLOAT32_ERROR = 2.0**-4
# A constant is rounded up to this many digits, so that a rule that computes it agrees between machines.
DIGITS = 6


@dataclass(frozen=True)
class UserRule:
    lipschitz: float | Callable[[Any], float | Tensor]
    float32_error: float


_RULES: weakref.WeakKeyDictionary[type, UserRule] = weakref.WeakKeyDictionary()


@public
def register_rule(
    layer: type[nn.Module],
    *,
    lipschitz: float | Callable[[Any], float | Tensor],
    float32_error: float = 2.0**-16,
) -> None:
    """State that modules of exactly this class obey ‖f(x) − f(x′)‖₂ ≤ L·‖x − x′‖₂ for all x and x′.

    `lipschitz` is L, or a function that works L out from a float64 copy of the module. The layer takes
    one tensor and returns one. Each entry of its float32 result is taken to be within
    float32_error·(1 + L·max|x| + max|f(x)|) of the exact one, and of its float64 result 2²⁴ times nearer.
    None of this is proved: sampling tries to refute it, and every result lists it as an assumption.
    """
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise InputError(f"register_rule takes a subclass of torch.nn.Module, not {type(layer).__name__}")
    if not callable(lipschitz) and _positive(lipschitz) is None:
        raise InputError(
            f"lipschitz= must be a positive number or a function of the module, not {lipschitz!r}"
        )
    if (error := _positive(float32_error)) is None or error > MOST_FLOAT32_ERROR:
        raise InputError(f"float32_error= must lie above 0 and at most at {MOST_FLOAT32_ERROR}")
    _RULES[layer] = UserRule(lipschitz, error)


def rule_of(module: nn.Module) -> UserRule | None:
    """A subclass may compute something else, so it inherits no rule."""
    return _RULES.get(type_before_parametrizations(module))


def lower(builder: Builder, module: nn.Module, x: Value, shape: ops.Shape, dtype: torch.dtype) -> Value:
    """The module, which has a rule and returns that shape, applied to x; unless sampling refutes the rule."""
    rule, name = rule_of(module), type_before_parametrizations(module).__name__
    assert rule is not None
    wide = _in_float64(module)
    op = ops.Custom(_constant(builder, rule, wide), rule.float32_error, _fingerprint(wide), wide)
    draft = replace(x, name=builder.layer, op=op, inputs=(x.index,), input_shapes=(x.shape,), shape=shape)
    batched, differenced = _takes_batches(draft), None if _has_gradient(draft) else run_differenced
    draft = replace(draft, op=replace(op, batched=batched, differenced=differenced))
    refute(draft, copy.deepcopy(module) if dtype == torch.float32 else None)
    builder.assume(
        f"{builder.layer}: by a registered rule, which is not proved, this {name} has a Lipschitz constant L "
        f"of at most {op.lipschitz:g}, and each entry of its result f(x) errs by at most "
        f"{op.float32_error:.3g}·(1 + L·max|x| + max|f(x)|) in float32, and 2²⁴ times less in float64."
    )
    return builder.custom(x, draft.op, shape)


def blame_rules(graph: Graph) -> None:
    """Call this when a witness contradicts a bound. It returns only if no user's rule can be at fault."""
    if names := list(dict.fromkeys(node.name for node in graph.nodes if isinstance(node.op, ops.Custom))):
        raise UnsupportedModel(
            "', '".join(names[:4]),
            "the model is steeper than the registered rules allow, so one is false; raise its lipschitz=",
        )


def _positive(number: Any) -> float | None:
    try:
        found = math.nan if isinstance(number, str | bool) else float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return found if 1e-150 < found < 1e150 else None


def _constant(builder: Builder, rule: UserRule, module: nn.Module) -> float:
    try:
        given = rule.lipschitz(copy.deepcopy(module)) if callable(rule.lipschitz) else rule.lipschitz
    except Exception as error:  # noqa: BLE001 - the user's own code may raise anything
        builder.refuse(f"its rule fails ({type(error).__name__}: {str(error)[:200]}); repair lipschitz=")
    if (constant := _positive(given)) is None:
        builder.refuse(f"its rule gives {given!r}; make lipschitz= return one positive, finite number")
    return float(decimal.Context(DIGITS, decimal.ROUND_CEILING).create_decimal(repr(constant)))


def _in_float64(module: nn.Module) -> nn.Module:
    wide = copy.deepcopy(module).double()
    for part in wide.modules():
        for name, attribute in list(vars(part).items()):
            if isinstance(attribute, Tensor) and attribute.is_floating_point():
                setattr(part, name, attribute.double())
    return wide


def _fingerprint(module: nn.Module) -> str:
    """Of the class names, weights, buffers and plain attributes of the module and those within it."""
    bookkeeping = set(vars(nn.Module()))
    parts = {
        path: [
            type(part).__qualname__,
            _plain({name: held for name, held in vars(part).items() if name not in bookkeeping}),
        ]
        for path, part in module.named_modules()
    }
    return digest([parts, dict(module.named_parameters()), dict(module.named_buffers())])


def _plain(held: Any) -> Any:
    if isinstance(held, dict):
        return {str(key): _plain(entry) for key, entry in held.items()}
    if isinstance(held, np.ndarray | np.generic):
        return _plain(held.tolist())
    if isinstance(held, list | tuple):
        return list(map(_plain, held))
    if isinstance(held, Tensor | bool | int | float | str | None):
        return held
    return getattr(held, "__qualname__", type(held).__qualname__)


def _takes_batches(node: Value) -> bool:
    if not node.input_shapes[0][:1] == node.shape[:1] == (1,):
        return False
    try:
        y = node.op.module.forward(torch.ones(3, *node.input_shapes[0][1:], dtype=torch.float64))
    except Exception:  # noqa: BLE001 - a layer that was written for one sample is run on one at a time
        return False
    return tuple(y.shape) == (3, *node.shape[1:])


@torch.enable_grad()
def _has_gradient(node: Value) -> bool:
    x = torch.ones(1, *node.input_shapes[0], dtype=torch.float64, requires_grad=True)
    try:
        torch.autograd.grad(custom.run(node, x).sum(), x)
    except (UnsupportedModel, RuntimeError):
        return False
    return True
