"""Layers of several computed operands: skips, products, attention and recurrence."""

import operator
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F

from tests.campaign import exact
from tests.campaign.draft import single
from tests.campaign.layers import tensors

JOINS = {
    "Add": (operator.add, operator.add),
    "Sum": (operator.add, operator.add),
    "Sub": (operator.sub, operator.sub),
    "Mean": (lambda a, b: (a + b) / 2, lambda a, b: (a + b) * Fraction(1, 2)),
    "Max": ({"maximum": torch.maximum, "max": torch.max}, np.maximum),
    "Min": ({"minimum": torch.minimum, "min": torch.min}, np.minimum),
    "Mul": (operator.mul, operator.mul),
}
CONCATS = (torch.cat, torch.concat, torch.concatenate)


def join(d, first, second, op):
    in_torch, exactly = JOINS[op]
    return d.add(op, [first, second], torch=in_torch, onnx=lambda g, a, b: g(op, a, b), exact=exactly)


def concat(d, first, second):
    axis = d.between(1, len(d.shape(first)))
    return d.add(
        f"Concat({axis})", [first, second],
        torch={cat.__name__: lambda *pair, cat=cat: cat(pair, axis) for cat in CONCATS},
        onnx=lambda g, *pair: g("Concat", *pair, axis=axis),
        exact=lambda *pair: np.concatenate(pair, axis),
    )  # fmt: skip


def product(d, x):
    if len(d.shape(x)) == 1 or d.chance(0.5):
        return join(d, x, d.pick(x, tensors.dense(d, x, d.pick(1, d.shape(x)[-1]))), "Mul")
    rank = len(d.shape(x))
    order = [*range(rank - 1), rank, rank - 1]
    in_torch = {"matmul": lambda a, b: a @ b.mT}
    if rank == 2:
        in_torch["bmm"] = lambda a, b: a.bmm(b.transpose(1, 2))
        in_torch["baddbmm"] = lambda a, b: torch.baddbmm(a.new_zeros(()), a, b.transpose(1, 2))
    return d.add(
        "MatMul", [x, tensors.dense(d, x, d.shape(x)[-1])],
        torch=in_torch,
        onnx=lambda g, a, b: g("MatMul", a, g("Transpose", b, perm=order)),
        exact=lambda a, b: exact.matmul(a, b.transpose(order)),
    )  # fmt: skip


def power(d, x):
    exponent = d.pick(1, 2, 3, 4, 8)
    return d.add(
        f"Pow({exponent})", [x],
        torch=lambda x: x**exponent, onnx=lambda g, x: g("Pow", x, exponent), exact=lambda x: x**exponent,
    )  # fmt: skip


def glu(d, x):
    width = d.between(1, 2)

    def write(g, x):
        value, gate = (g("Slice", x, [start], [start + width], [-1]) for start in (0, width))
        return g("Mul", value, g("Sigmoid", gate))

    return d.add(
        "GLU", [tensors.dense(d, x, 2 * width)],
        torch=F.glu, onnx=write, exact=lambda x: x[..., :width] * exact.sigmoid(x[..., width:]),
    )  # fmt: skip


def attention(d, x):
    if len(d.shape(x)) != 2:
        return None
    tokens, width, causal = d.shape(x)[0], d.between(1, 3), d.chance(0.4)
    scale, fused = single(d.pick(1, 0.25, width**-0.5)), d.opset >= 23
    guarded = d.chance(0.3)
    keep = np.tri(tokens, dtype=int) if causal else np.ones((tokens, tokens), int)

    def write(g, query, key, value):
        if fused:
            heads = {"q_num_heads": 1, "kv_num_heads": 1}
            return g("Attention", query, key, value, scale=scale, is_causal=int(causal), **heads)
        scores = g("Mul", g("MatMul", query, g("Transpose", key, perm=[0, 2, 1])), scale)
        scores = g("Add", scores, np.where(keep, 0, -np.inf).astype(np.float32)) if causal else scores
        shares = g("Softmax", scores, axis=-1)
        return g("MatMul", g("Where", g("IsNaN", shares), 0, shares) if guarded else shares, value)

    def exactly(query, key, value):
        scores = exact.matmul(query, key.transpose(0, 2, 1)) * Fraction(scale)
        return exact.matmul(exact.softmax(scores, -1, keep.astype(object)), value)

    return d.add(
        f"Attention({causal}, {scale:g})", [tensors.dense(d, x, width) for _ in range(3)],
        torch=lambda *operands: F.scaled_dot_product_attention(*operands, is_causal=causal, scale=scale),
        onnx=write, exact=exactly,
    )  # fmt: skip


def _rnn(fed, kept, hidden, cell):
    return exact.tanh(fed[0] + kept[0]), cell


def _relu_rnn(fed, kept, hidden, cell):
    return exact.relu(fed[0] + kept[0]), cell


def _gru(fed, kept, hidden, cell):
    reset, update = exact.sigmoid(fed[:2] + kept[:2])
    return (1 - update) * exact.tanh(fed[2] + reset * kept[2]) + update * hidden, cell


def _lstm(fed, kept, hidden, cell):
    gates = fed + kept
    admit, forget, emit = exact.sigmoid(gates[[0, 1, 3]])
    cell = forget * cell + admit * exact.tanh(gates[2])
    return emit * exact.tanh(cell), cell


# ONNX's op and attributes, torch's layer and cell, where ONNX's gates stand among torch's, and an exact step.
CELLS = {
    "RNN": ("RNN", {}, torch.rnn_tanh, torch.rnn_tanh_cell, [0], _rnn),
    "ReluRNN": ("RNN", {"activations": ["Relu"]}, torch.rnn_relu, torch.rnn_relu_cell, [0], _relu_rnn),
    "GRU": ("GRU", {"linear_before_reset": 1}, torch.gru, torch.gru_cell, [1, 0, 2], _gru),
    "LSTM": ("LSTM", {}, torch.lstm, torch.lstm_cell, [0, 3, 1, 2], _lstm),
}


def recurrent(d, x):
    if len(d.shape(x)) != 2 or d.shape(x)[0] > 3:
        return None
    name, width = d.pick(*CELLS), d.between(1, 2)
    op, attributes, function, torch_cell, order, advance = CELLS[name]
    rows = len(order) * width

    def by_cells(x, *weights):
        start, outputs = x.new_zeros(len(x), width), []
        state = (start, start) if op == "LSTM" else start
        for token in range(x.shape[1]):
            state = torch_cell(x.select(1, token), state, *weights)
            outputs.append(state[0] if op == "LSTM" else state)
        return torch.stack(outputs, 1)

    def in_torch(x, *weights):
        start = x.new_zeros(1, len(x), width)
        return function(
            x, (start, start) if op == "LSTM" else start, weights, True, 1, 0.0, False, False, True
        )[0]

    def write(g, x, *weights):
        W, R, *biases = (w.reshape(len(order), -1)[order].reshape(1, *w.shape) for w in weights)
        steps = g("Transpose", x, perm=[1, 0, 2])
        y = g(op, steps, W, R, np.concatenate(biases, 1), hidden_size=width, **attributes)
        return g("Transpose", g.with_axes("Squeeze", y, [1], 13), perm=[1, 0, 2])

    def exactly(x, W, R, fed_bias, kept_bias):
        hidden = cell = exact.fractions(np.zeros(width))
        outputs = []
        for fed in exact.matmul(x[0], W.T) + fed_bias:
            kept = exact.matmul(R, hidden) + kept_bias
            hidden, cell = advance(fed.reshape(-1, width), kept.reshape(-1, width), hidden, cell)
            outputs.append(hidden)
        return np.stack(outputs)[None]

    return d.add(
        name, [x], d.weight((rows, d.shape(x)[1]), d.gain(x)), d.weight((rows, width)),
        d.offset((rows,), 1), d.offset((rows,), 1),
        torch={"layer": in_torch, "cell": by_cells}, onnx=write, exact=exactly,
    )  # fmt: skip


PRODUCTS = (*[product, attention, recurrent] * 3, power, glu)
