"""What a lowering is given, and how a table lists it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.frontends.builder import Builder, Value

aten = torch.ops.aten

# A tensor computed from the model's input, or a constant.
Operand = Value | Tensor | float


@dataclass(frozen=True)
class Call:
    """One use of an aten op. `dtype` is that of the result in the source model."""

    builder: Builder
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dtype: torch.dtype

    def rerun(self, *first: Any) -> Any:
        """torch's own op with its first arguments replaced, and all the others as the model gave them."""
        return self.op(*first, *self.args[len(first) :], **self.kwargs)


@dataclass(frozen=True)
class Rule:
    """`lower(call, **arguments)` gets every argument of the op under torch's name for it.

    An argument that its signature lacks is refused, and so is a computed tensor outside `computed`.
    It returns a Value, or a list for an op with several results, of which it may omit the last.
    """

    lower: Callable[..., Any]
    computed: tuple[str, ...] = ("input",)
    problem: str | None = None  # of a `refusal`


def refusal(problem: str) -> Rule:
    """The entry of an op that deserves a better reason than "not supported"."""
    return Rule(lambda call, **_: call.builder.refuse(problem), ("input", "other"), problem)
