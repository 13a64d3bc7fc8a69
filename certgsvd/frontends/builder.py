"""Builds a graph one checked node at a time. Both front ends lower their ops through it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Shape
from certgsvd.frontends import limits, squares

Value = Node[Any]
Constant = Tensor | float

WITHOUT_INTEGERS = "take that step out of the model, or certify the part before it or after it"


class Builder:
    """Set `layer` to the source layer's name before lowering it: nodes and refusals carry that name."""

    def __init__(self, input_shape: Shape) -> None:
        self.layer = "input"
        self._nodes: list[Value] = []
        self._assumptions: dict[str, None] = {}
        # For each padded tensor: its source, margins and mode, so that a convolution can absorb them.
        self.paddings: dict[int, tuple[Value, Sequence[tuple[int, int]], str]] = {}
        # The minimum and the maximum of each two tensors compared so far, so that MaxMin stays one block.
        self.comparisons: dict[object, tuple[Value, Value]] = {}
        # What `spelled_norms` has noted about each tensor.
        self.facts: dict[Value, Any] = {}
        self.budget = limits.Budget()
        self.input = self._emit(ops.Input(), (), input_shape)

    def finish(self, output: Value) -> Graph:
        graph = Graph(tuple(self._nodes), tuple(self._assumptions))
        return squares.with_squares_as_curves(graph.up_to(output.index))

    def refuse(self, problem: str) -> NoReturn:
        raise UnsupportedModel(self.layer, problem)

    def assume(self, sentence: str) -> None:
        """Record where the graph is a reading of the source model rather than a copy."""
        self._assumptions[sentence] = None

    def source(self, x: Value, which: int = 0) -> Value:
        """An input of the node that computed x."""
        return self._nodes[x.inputs[which]]

    def check_size(self, shape: Sequence[int]) -> None:
        """Call this before allocating for a result or a table of that shape."""
        limits.check_size(self.layer, shape)

    def axis(self, x: Value, axis: int) -> int:
        if not -len(x.shape) <= axis < len(x.shape):
            self.refuse(f"a tensor of shape {x.shape} has no axis {axis}; check --input-shape")
        return axis % len(x.shape)

    def axes(self, x: Value, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted({self.axis(x, axis) for axis in axes}))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if math.prod(shape) != x.size:
            self.refuse(f"cannot reshape {x.shape} to {tuple(shape)}; check --input-shape")
        if isinstance(x.op, ops.Reshape) and tuple(shape) != x.shape:
            x = self.source(x)
        return x if tuple(shape) == x.shape else self._emit(ops.Reshape(), (x,), shape)

    def rearrange(self, x: Value, move: Callable[[Tensor], Tensor]) -> Value:
        """Any op that only moves, copies or drops entries, or fills in zeros.

        `move` is run on a tensor of the entries' positions, counted from 1.
        """
        if isinstance(x.op, ops.Gather):
            x, positions = self.source(x), x.op.index + 1
        else:
            positions = torch.arange(1, x.size + 1).reshape(x.shape)
        moved = move(positions)
        self.check_size(moved.shape)
        index = (moved - 1).contiguous()
        if torch.equal(index.reshape(-1), torch.arange(x.size)):
            return self.reshape(x, index.shape)
        return self._emit(ops.Gather(index), (x,), index.shape)

    def broadcast(self, x: Value, *shapes: Sequence[int]) -> Value:
        # torch.broadcast_shapes imports sympy, which takes longer than loading a small model.
        try:
            views = (torch.empty((), device="cpu").expand(tuple(own)) for own in (x.shape, *shapes))
            shape = tuple(torch.broadcast_tensors(*views)[0].shape)
        except RuntimeError:
            other = tuple(max(shapes, key=math.prod))
            self.refuse(f"shapes {x.shape} and {other} do not broadcast; check --input-shape")
        if math.prod(shape) == x.size:
            return self.reshape(x, shape)
        return self.rearrange(x, lambda positions: positions.expand(shape))

    def add(self, a: Value, b: Value) -> Value:
        a, b = self.broadcast(a, b.shape), self.broadcast(b, a.shape)
        return self._emit(ops.Add(), (a, b), a.shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis = self.axis(parts[0], axis)
        if len({(*part.shape[:axis], -1, *part.shape[axis + 1 :]) for part in parts}) > 1:
            self.refuse(f"cannot join shapes {[part.shape for part in parts]}; check --input-shape")
        shape = _replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self._emit(ops.Concat(axis), parts, shape)

    def affine(
        self,
        x: Value,
        *,
        center: Constant = 0.0,
        scale: Constant = 1.0,
        divisor: Constant = 1.0,
        shift: Constant = 0.0,
        eps: float | None = None,
    ) -> Value:
        """(x − center)·scale/divisor + shift; with `eps`, √(divisor + eps) divides."""
        constants = [self._weights(constant) for constant in (center, scale, divisor, shift)]
        x = self.broadcast(x, *(constant.shape for constant in constants))
        center, scale, divisor, shift = (_of_rank(constant, x) for constant in constants)
        op = ops.Affine(center, scale, divisor, shift, eps)
        size = linear.gain(op).abs()
        if not (((size > 1e-150) & (size < 1e150)) | ((scale == 0) & (size == 0))).all():
            self.refuse(
                "it divides by zero or by the root of a negative variance, or scales by a factor "
                "outside 1e±150; repair the checkpoint"
            )
        return self._emit(op, (x,), x.shape)

    def dense(
        self,
        x: Value,
        weight: Tensor,
        bias: Tensor | None = None,
        axis: int = -1,
        executed_terms: int = 0,
        executed_error: Tensor | None = None,
    ) -> Value:
        """`weight` (out × in) along an axis. See `ops.Dense` for the last two arguments."""
        axis = self.axis(x, axis)
        if weight.ndim != 2 or weight.shape[1] != x.shape[axis]:
            self.refuse(
                f"a weight of shape {tuple(weight.shape)} does not fit {x.shape}; check --input-shape"
            )
        op = ops.Dense(
            self._weights(weight), self._bias(bias, len(weight)), axis, executed_terms, executed_error
        )
        return self._emit(op, (x,), _replaced(x.shape, axis, len(weight)))

    def convolution(self, x: Value, op: ops.Conv | ops.ConvTranspose, space: Sequence[int]) -> Value:
        """The op, with outputs of that spatial size. `layers.conv` works the size out."""
        weight, transposed = op.weight, isinstance(op, ops.ConvTranspose)
        channels = (len(weight), weight.shape[1] * op.groups)
        inputs, outputs = channels if transposed else reversed(channels)
        if len(x.shape) != weight.ndim or x.shape[1] != inputs or len(weight) % op.groups:
            self.refuse(
                f"a kernel of shape {tuple(weight.shape)} does not fit {x.shape}; check --input-shape"
            )
        op = dataclasses.replace(op, weight=self._weights(weight), bias=self._bias(op.bias, outputs))
        return self._emit(op, (x,), (x.shape[0], outputs, *space))

    def activation(self, x: Value, kind: str, *parameters: Constant) -> Value:
        tensors = [self._weights(parameter, allow_infinite=kind == "clamp") for parameter in parameters]
        x = self.broadcast(x, *(tensor.shape for tensor in tensors))
        if kind == "clamp" and not torch.zeros_like(tensors[0]).clamp(*tensors).isfinite().all():
            self.refuse("its limits leave no finite value; repair them")
        if kind == "clamp" and (tensors[0] > tensors[1]).any():
            self.refuse("its lower limit lies above its upper limit; swap them")
        return self._emit(ops.Activation(kind, tuple(_of_rank(t, x) for t in tensors)), (x,), x.shape)

    def mark(self, x: Value, kind: str, note: Tensor) -> Value:
        """x as a pending node of that kind, which holds the note as it is: no copy, in any dtype."""
        return self._emit(ops.Activation(kind, (note,)), (x,), x.shape)

    def max_over(self, x: Value, windows: Tensor, space: Sequence[int]) -> Value:
        self.budget.weigh(self.layer, windows.numel())
        return self._emit(ops.MaxPool(windows), (x,), (*x.shape[:2], *space))

    def normalize(self, x: Value, eps: float, centered: bool) -> Value:
        if not 0 < eps < math.inf:
            self.refuse(f"with eps = {eps} its slope has no bound; give it a positive eps")
        return self._emit(ops.Normalize(float(eps), centered), (x,), x.shape)

    def softmax(self, x: Value, axis: int, log: bool = False, keep: Tensor | None = None) -> Value:
        """Entries where the boolean `keep` is False count as −∞."""
        axis = self.axis(x, axis)
        if keep is None or keep.all():
            return self._emit(ops.Softmax(axis, log), (x,), x.shape)
        x = self.broadcast(x, keep.shape)
        keep = _of_rank(keep, x).clone()
        if log or not keep.any(axis).all():
            self.refuse(
                "its mask makes an output NaN or infinite; keep an entry of each row, and take no log"
            )
        return self._emit(ops.Softmax(axis, log, keep), (x,), x.shape)

    def length(self, x: Value, eps: float = 0.0) -> Value:
        """√(Σx² + eps) along the last axis, which shrinks to length 1."""
        if not 0 <= eps < math.inf:
            self.refuse(f"with eps = {eps} its slope has no bound; give it an eps of 0 or more")
        return self._emit(ops.Length(float(eps)), (x,), (*x.shape[:-1], 1))

    def multiply(self, a: Value, b: Value) -> Value:
        a, b = self.broadcast(a, b.shape), self.broadcast(b, a.shape)
        return self._emit(ops.Multiply(), (a, b), a.shape)

    def matmul(self, a: Value, b: Value) -> Value:
        """The matrix product of two computed tensors of rank 2 or more, whose leading axes broadcast."""
        if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
            self.refuse(f"cannot multiply matrices of shapes {a.shape} and {b.shape}; check --input-shape")
        a = self.broadcast(a, (*b.shape[:-2], 1, 1))
        b = self.broadcast(b, (*a.shape[:-2], 1, 1))
        return self._emit(ops.MatMul(), (a, b), (*a.shape[:-1], b.shape[-1]))

    def custom(self, x: Value, op: ops.Custom, shape: Sequence[int]) -> Value:
        return self._emit(op, (x,), shape)

    def _weights(self, constant: Constant, allow_infinite: bool = False) -> Tensor:
        if isinstance(constant, Tensor) and constant.is_complex():
            self.refuse("it has complex weights; write it with real ones")
        self.budget.weigh(self.layer, constant.numel() if isinstance(constant, Tensor) else 1)
        # A copy, so that training the caller's module on does not change the graph.
        given = (
            constant.detach()
            if isinstance(constant, Tensor)
            else torch.as_tensor(constant, dtype=torch.float64)
        )
        weights = given.to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
        ends = torch.stack(weights.aminmax()) if weights.numel() else weights
        if ends.isnan().any() or (not allow_infinite and ends.isinf().any()):
            self.refuse("it has a NaN or infinite weight; use a checkpoint from before training diverged")
        return weights

    def _bias(self, bias: Tensor | None, outputs: int) -> Tensor | None:
        if bias is not None and tuple(bias.shape) != (outputs,):
            self.refuse(f"a bias of shape {tuple(bias.shape)} does not fit its {outputs} outputs")
        return None if bias is None else self._weights(bias)

    def _emit(self, op: ops.Op, inputs: Sequence[Value], shape: Sequence[int]) -> Value:
        self.check_size(shape)
        if not isinstance(op, ops.Reshape):
            self.budget.compute(self.layer, shape)
        if len(self._nodes) == limits.MAX_NODES:
            self.refuse(f"up to here the model is past the limit of {limits.MAX_NODES:,} ops; end it earlier")
        sources, shapes = tuple(x.index for x in inputs), tuple(x.shape for x in inputs)
        self._nodes.append(Node(len(self._nodes), self.layer, op, sources, shapes, tuple(map(int, shape))))
        return self._nodes[-1]


def _replaced(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _of_rank(constant: Tensor, x: Value) -> Tensor:
    return constant.reshape((1,) * (len(x.shape) - constant.ndim) + tuple(constant.shape))
