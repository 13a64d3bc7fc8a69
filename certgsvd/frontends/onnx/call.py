"""One ONNX node as its lowering sees it. What the lowering leaves unread is refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import onnx
import torch
from torch import Tensor

from certgsvd.frontends import moves
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.onnx.signature import Signature

# A tensor that is known at import, or one that depends on the model's input.
Operand = np.ndarray | Value
Lowering = Callable[["Call"], Operand | Sequence[Operand]]

# Attributes that are 0 or 1. Runtimes differ on what any other number means.
FLAGS = frozenset({
    "allowzero", "antialias", "ceil_mode", "count_include_pad", "exclude_outside", "fmod", "input_forget",
    "is_causal", "keepdims", "largest", "layout", "linear_before_reset", "noop_with_empty_axes", "saturate",
    "sorted", "spatial", "storage_order", "training_mode", "transA", "transB", "upper",
})  # fmt: skip


@dataclass
class Call:
    """`operands` has None for an input that is left out. `producers` are the calls that computed them."""

    node: onnx.NodeProto
    schema: onnx.defs.OpSchema
    layer: str
    builder: Builder
    signature: Signature
    operands: list[Operand | None]
    producers: list[Call | None]
    _read: set[str | int] = field(default_factory=set)

    @property
    def version(self) -> int:
        """The opset in which this op last changed, as of the model's opset."""
        return self.schema.since_version

    @property
    def x(self) -> Value:
        """The first input, which must be computed."""
        operand = self.operand(0)
        if operand is None or isinstance(operand, np.ndarray):
            self.refuse("only its first input may depend on the model's input; make the others constants")
        return operand

    def refuse(self, problem: str) -> NoReturn:
        self.builder.refuse(problem)

    def operand(self, position: int) -> Operand | None:
        self._read.add(position)
        return self.operands[position] if position < len(self.operands) else None

    def value(self, position: int) -> Value:
        """An input as a node, even if it is a constant."""
        operand = self.operand(position)
        if operand is None or isinstance(operand, np.ndarray):
            return moves.as_value(self.builder, self.weight(position))
        return operand

    def all_operands(self) -> list[Operand]:
        operands = map(self.operand, range(len(self.operands)))
        return [operand for operand in operands if operand is not None]

    def computed_and_constants(self) -> tuple[list[Value], list[Tensor]]:
        """The inputs of an op that does not care about their order."""
        operands = self.all_operands()
        computed = [operand for operand in operands if not isinstance(operand, np.ndarray)]
        return computed, [exact(operand) for operand in operands if isinstance(operand, np.ndarray)]

    def constant(self, position: int) -> np.ndarray | None:
        operand = self.operand(position)
        if operand is not None and not isinstance(operand, np.ndarray):
            self.refuse(
                f"its input {self.node.input[position]!r} depends on the model's input, which "
                f"{self.node.op_type} is not supported with; make it a constant"
            )
        return operand

    def optional_weight(self, position: int) -> Tensor | None:
        constant = self.constant(position)
        return None if constant is None else exact(constant)

    def weight(self, position: int) -> Tensor:
        weight = self.optional_weight(position)
        if weight is None:
            self.refuse(f"its input {position} is missing; export the model again")
        return weight

    def attribute(self, name: str, default: Any = None) -> Any:
        """The node's value, else the default of the model's opset, else `default`."""
        self._read.add(name)
        declared: Any = self.schema.attributes.get(name)
        given = [attribute for attribute in self.node.attribute if attribute.name == name]
        if given and (declared is None or len(given) > 1 or given[0].type != declared.type.value):
            self.refuse(f"its attribute {name!r} is not valid in this opset; export the model again")
        if not given and (declared is None or not declared.default_value.name):
            return default
        value = onnx.helper.get_attribute_value(
            given[0] if given else self.schema.attributes[name].default_value
        )
        if name in FLAGS and value not in (0, 1):
            self.refuse(f"runtimes disagree on what {name} = {value} means; use 0 or 1")
        return value.decode() if isinstance(value, bytes) else value

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """Numbers that older opsets give as an attribute and newer ones as an input."""
        if name in self.schema.attributes:
            return self.attribute(name, default)
        constant = self.constant(position)
        return default if constant is None else constant.tolist()

    def choice(self, name: str, supported: Sequence[Any], default: Any = None) -> Any:
        value = self.attribute(name, default)
        if value not in supported:
            self.refuse(f"{name} = {value!r} is not supported; use {' or '.join(map(repr, supported))}")
        return value

    def without_effect(self, *attributes: str) -> None:
        """Accept attributes that cannot change the real-valued function of the first output."""
        self._read.update(attributes)

    def require_all_read(self) -> None:
        unread = [f"attribute {a.name!r}" for a in self.node.attribute if a.name not in self._read]
        unread += [
            f"input {name!r}" for i, name in enumerate(self.node.input) if name and i not in self._read
        ]
        if unread:
            self.refuse(f"{self.node.op_type}'s {unread[0]} is not supported; export the model without it")


def exact(constant: np.ndarray) -> Tensor:
    """Float64 holds every value of the narrower float types."""
    return torch.from_numpy(constant.astype(np.float64, casting="same_kind"))
