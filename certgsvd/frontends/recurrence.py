"""RNN, GRU and LSTM layers, unrolled over a sequence of fixed length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from certgsvd.core.errors import UnsupportedModel
from certgsvd.frontends import moves
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.limits import MAX_TENSOR_SIZE

# (h,), or (h, c) for an LSTM; each is (batch, width).
State = tuple[Value, ...]

MAX_STEPS = 1024


@dataclass(frozen=True)
class Weights:
    """One layer in one direction. The gates are stacked in torch's order: i, f, g, o, or r, z, n."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


@dataclass(frozen=True)
class _Gates:
    """Each gate gets its own rows of the weights, whose norm is smaller than that of them all."""

    builder: Builder
    weights: Weights
    count: int

    def of_input(self, gate: int, x: Value) -> Value:
        return self._dense(gate, x, self.weights.input, self.weights.input_bias)

    def of_hidden(self, gate: int, h: Value) -> Value:
        return self._dense(gate, h, self.weights.hidden, self.weights.hidden_bias)

    def value(self, gate: int, kind: str, x: Value, h: Value) -> Value:
        return self.builder.activation(
            self.builder.add(self.of_input(gate, x), self.of_hidden(gate, h)), kind
        )

    def _dense(self, gate: int, x: Value, weight: Tensor, bias: Tensor | None) -> Value:
        # A runtime may add up both products, and both biases, in one sum.
        terms = self.weights.input.shape[1] + self.weights.hidden.shape[1] + 2
        own_bias = None if bias is None else bias.chunk(self.count)[gate]
        return self.builder.dense(x, weight.chunk(self.count)[gate], own_bias, executed_terms=terms)


def _plain(kind: str, builder: Builder, weights: Weights, x: Value, state: State) -> State:
    return (_Gates(builder, weights, 1).value(0, kind, x, state[0]),)


def _gru(reset_first: bool, builder: Builder, weights: Weights, x: Value, state: State) -> State:
    gates, (h,) = _Gates(builder, weights, 3), state
    reset = gates.value(0, "sigmoid", x, h)
    if reset_first:
        recalled = gates.of_hidden(2, builder.multiply(reset, h))
    else:
        recalled = builder.multiply(reset, gates.of_hidden(2, h))
    new = builder.activation(builder.add(gates.of_input(2, x), recalled), "tanh")
    update = gates.value(1, "sigmoid", x, h)
    fresh = builder.multiply(builder.affine(update, scale=-1.0, shift=1.0), new)
    return (builder.add(fresh, builder.multiply(update, h)),)


def _lstm(builder: Builder, weights: Weights, x: Value, state: State) -> State:
    gates, (h, c) = _Gates(builder, weights, 4), state
    kept = builder.multiply(gates.value(1, "sigmoid", x, h), c)
    c = builder.add(kept, builder.multiply(gates.value(0, "sigmoid", x, h), gates.value(2, "tanh", x, h)))
    h = builder.multiply(gates.value(3, "sigmoid", x, h), builder.activation(c, "tanh"))
    return (h if weights.projection is None else builder.dense(h, weights.projection), c)


# Torch's GRU resets after the hidden weights, as ONNX's does with linear_before_reset.
CELLS: dict[str, Callable[[Builder, Weights, Value, State], State]] = {
    "tanh": partial(_plain, "tanh"),
    "relu": partial(_plain, "relu"),
    "gru": partial(_gru, False),
    "gru_reset_first": partial(_gru, True),
    "lstm": _lstm,
}


def check_steps(layer: str, steps: int) -> None:
    if steps > MAX_STEPS:
        raise UnsupportedModel(
            layer,
            f"its sequence of {steps:,} steps is past the limit of {MAX_STEPS:,}; "
            "give a shorter one with --input-shape",
        )


def steps_of(builder: Builder, x: Value, axis: int) -> list[Value]:
    """The sequence, whose time runs along the axis, as one tensor for each step."""
    check_steps(builder.layer, x.shape[axis])
    return [moves.take(builder, x, positions) for positions in moves.positions_of(x).unbind(axis)]


def unroll(
    builder: Builder,
    cell: str,
    weights: Weights,
    steps: Sequence[Value],
    initial: Sequence[Value | Tensor],
    reverse: bool = False,
) -> tuple[list[Value], State]:
    """The h of each step, in the order of `steps`, and the last state. `cell` is a key of CELLS."""
    if len(steps) * (weights.input.numel() + weights.hidden.numel()) > MAX_TENSOR_SIZE:
        builder.refuse(
            f"unrolled over {len(steps):,} steps it has more than {MAX_TENSOR_SIZE:,} weights; "
            "give a shorter sequence with --input-shape"
        )
    state, outputs = tuple(moves.as_value(builder, part) for part in initial), []
    for x in reversed(steps) if reverse else steps:
        state = CELLS[cell](builder, weights, x, state)
        outputs.append(state[0])
    return outputs[::-1] if reverse else outputs, state
