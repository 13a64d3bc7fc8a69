"""Lowerings of RNN, GRU and LSTM."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from certgsvd.frontends import moves, recurrence
from certgsvd.frontends.builder import Value
from certgsvd.frontends.onnx.call import Call, exact

# For each direction of a layer, whether it runs backwards.
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
PLAIN_CELLS = {"Tanh": "tanh", "Relu": "relu"}


def rnn(call: Call) -> list[Value]:
    kinds = _activations(call, ["Tanh"])
    if not set(kinds) <= set(PLAIN_CELLS):
        call.refuse(f"the activations {kinds} are not supported; use Tanh or Relu")
    return _layer(call, [PLAIN_CELLS[kind] for kind in kinds], gates=[0], states=1)


def gru(call: Call) -> list[Value]:
    _require_activations(call, ["Sigmoid", "Tanh"])
    cell = "gru" if call.attribute("linear_before_reset") else "gru_reset_first"
    return _layer(call, [cell] * 2, gates=[1, 0, 2], states=1)


def lstm(call: Call) -> list[Value]:
    _require_activations(call, ["Sigmoid", "Tanh", "Tanh"])
    call.choice("input_forget", [0])
    return _layer(call, ["lstm"] * 2, gates=[0, 2, 3, 1], states=2)


def _activations(call: Call, usual: list[str]) -> list[str]:
    return [name.decode() for name in call.attribute("activations", [])] or usual * 2


def _require_activations(call: Call, usual: list[str]) -> None:
    if _activations(call, usual) not in (usual, usual * 2):
        call.refuse(f"its activations are not supported; use {', '.join(usual)}")


def _layer(call: Call, cells: Sequence[str], gates: Sequence[int], states: int) -> list[Value]:
    """Y and the last states. `gates` says where each gate, in torch's order, lies among ONNX's."""
    builder, batch_first = call.builder, call.choice("layout", [0, 1], default=0)
    call.without_effect("hidden_size")  # The weights say it too.
    steps = recurrence.steps_of(builder, call.value(0), batch_first)
    if (lengths := call.constant(4)) is not None and (lengths != len(steps)).any():
        call.refuse("its sequences end early; give inputs of the length that is to be certified")
    sequences, ends = [], []
    for side, reverse in enumerate(DIRECTIONS[call.choice("direction", list(DIRECTIONS))]):
        weights = _weights(call, side, gates)
        shape = (steps[0].shape[0], weights.hidden.shape[1])
        initial = [_initial(call, 5 + part, side, shape, batch_first) for part in range(states)]
        outputs, last = recurrence.unroll(builder, cells[side], weights, steps, initial, reverse)
        sequences.append(moves.stack(builder, outputs, batch_first))
        ends.append(last)
    lasts = (moves.stack(builder, parts, batch_first) for parts in zip(*ends, strict=True))
    return [moves.stack(builder, sequences, 1 + batch_first), *lasts]


def _weights(call: Call, side: int, gates: Sequence[int]) -> recurrence.Weights:
    biases = call.optional_weight(3)
    parts = [call.weight(1)[side], call.weight(2)[side], *(() if biases is None else biases[side].chunk(2))]
    return recurrence.Weights(
        *(part.unflatten(0, (len(gates), -1))[list(gates)].flatten(0, 1) for part in parts)
    )


def _initial(call: Call, position: int, side: int, shape: tuple[int, int], axis: int) -> Value | Tensor:
    given = call.operand(position)
    if given is None:
        return torch.zeros(shape)
    if not isinstance(given, np.ndarray):
        return moves.select(call.builder, given, axis, side)
    state = exact(given).select(axis, side)
    # A model with a fixed batch repeats the state for each sample.
    return state[:1].expand(shape) if (state == state[:1]).all() else state
