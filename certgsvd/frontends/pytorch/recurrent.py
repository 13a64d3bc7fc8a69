"""Lowerings of torch's recurrent layers and cells."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from certgsvd.frontends import moves, recurrence
from certgsvd.frontends.builder import Builder, Value
from certgsvd.frontends.pytorch.normalization import RANDOM
from certgsvd.frontends.pytorch.rule import Call, Rule, aten, refusal

Part = Value | Tensor


def _parts(hx: Part | Sequence[Part]) -> Sequence[Part]:
    return hx if isinstance(hx, Sequence) else [hx]


def _cell(
    cell: str,
    call: Call,
    input: Part,
    hx: Part | Sequence[Part],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
) -> Value | list[Value]:
    weights, x = recurrence.Weights(w_ih, w_hh, b_ih, b_hh), moves.as_value(call.builder, input)
    _, state = recurrence.unroll(call.builder, cell, weights, [x], _parts(hx))
    return list(state) if len(state) > 1 else state[0]


def _layers(
    cell: str,
    call: Call,
    input: Part,
    hx: Part | Sequence[Part],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    builder, directions, time = call.builder, 1 + bidirectional, int(batch_first)
    if train and dropout != 0 and num_layers > 1:
        builder.refuse(RANDOM)
    count = len(params) // (num_layers * directions)
    steps, last = recurrence.steps_of(builder, moves.as_value(builder, input), time), []
    for first in range(0, num_layers * directions, directions):
        runs = []
        for number in range(first, first + directions):
            weights = _weights(params[number * count : (number + 1) * count], has_biases)
            initial = [_row(builder, part, number) for part in _parts(hx)]
            outputs, state = recurrence.unroll(builder, cell, weights, steps, initial, reverse=number > first)
            runs.append(outputs)
            last.append(state)
        steps = [builder.concat(both, -1) for both in zip(*runs, strict=True)]
    return [
        moves.stack(builder, steps, time),
        *(moves.stack(builder, part, 0) for part in zip(*last, strict=True)),
    ]


def _weights(params: Sequence[Tensor], has_biases: bool) -> recurrence.Weights:
    """torch lists the two weights, then the two biases if any, then the projection if any."""
    return (
        recurrence.Weights(*params)
        if has_biases
        else recurrence.Weights(params[0], params[1], None, None, *params[2:])
    )


def _row(builder: Builder, x: Part, number: int) -> Part:
    return x[number] if isinstance(x, Tensor) else moves.select(builder, x, 0, number)


RULES: dict[Any, Rule] = {
    aten.lstm.input: Rule(partial(_layers, "lstm"), ("input", "hx")),
    aten.gru.input: Rule(partial(_layers, "gru"), ("input", "hx")),
    aten.rnn_tanh.input: Rule(partial(_layers, "tanh"), ("input", "hx")),
    aten.rnn_relu.input: Rule(partial(_layers, "relu"), ("input", "hx")),
    aten.lstm_cell.default: Rule(partial(_cell, "lstm"), ("input", "hx")),
    aten.gru_cell.default: Rule(partial(_cell, "gru"), ("input", "hx")),
    aten.rnn_tanh_cell.default: Rule(partial(_cell, "tanh"), ("input", "hx")),
    aten.rnn_relu_cell.default: Rule(partial(_cell, "relu"), ("input", "hx")),
    aten._pack_padded_sequence.default: refusal(
        "a packed sequence has no fixed length; pass the layer a plain tensor of the length to certify"
    ),
}
