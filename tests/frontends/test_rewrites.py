"""A rewrite is exact, and takes nothing that only resembles its pattern. No replay stands behind it here."""

import math

import pytest
import torch
from torch import nn

from certgsvd.core.errors import UnsupportedModel
from certgsvd.core.graph.activations import CURVES
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.ops import Length
from certgsvd.frontends import attention, gates, layers, lengths, spelled_norms
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.pending import ERF, SIGN
from tests.frontends.test_custom import layer_of, traced
from tests.nets import build
from tests.rigor.exact import floats

X = torch.linspace(-4, 4, 48, dtype=torch.float64).view(-1, 2)
ROOT = math.sqrt(2 / math.pi)
FUNCTIONS = {ERF: torch.erf, SIGN: torch.sign, **{kind: curve.function for kind, curve in CURVES.items()}}


class Eager:
    """Works out at once what a Builder would record."""

    add, multiply = staticmethod(torch.add), staticmethod(torch.mul)

    def activation(self, x, kind, *parameters):
        return FUNCTIONS[kind](x, *parameters)

    def affine(self, x, center=0.0, scale=1.0, divisor=1.0, shift=0.0, eps=None):
        return (x - center) * scale / (divisor if eps is None else math.sqrt(divisor + eps)) + shift

    def dense(self, x, weight, bias=None):
        return nn.functional.linear(x, weight, bias)


def clamped(b, x, ceiling, **line):
    return x, b.activation(b.affine(x, **line), "clamp", 0.0, ceiling)


def one_plus(b, x, kind, **line):
    return b.affine(b.activation(x, kind), **{"shift": 1.0, **line})


def tanh_form(b, x, cubic=0.044715, **line):
    cube = b.affine(b.multiply(x, b.multiply(x, x)), scale=cubic)
    return x, one_plus(b, b.affine(b.add(x, cube), scale=ROOT), "tanh", **line)


def underflowing_cubic(b, x):
    """Exactly GELU's, but float32 loses the cubic term."""
    small = b.affine(x, scale=2.0**-80)
    cube = b.multiply(b.multiply(small, small), b.affine(x, scale=2.0**80))
    cubic = b.add(b.affine(x, scale=ROOT), b.affine(cube, scale=0.044715 * ROOT * 2.0**80))
    return x, one_plus(b, cubic, "tanh")


def sigmoid_of(b, x, **line):
    return x, b.activation(b.affine(x, **line), "sigmoid")


GATES = {
    "silu": lambda b, x: (b.affine(x, scale=3.0), b.affine(sigmoid_of(b, x, divisor=0.7)[1], divisor=5.0)),
    "mish": lambda b, x: (x, b.activation(b.activation(x, "softplus"), "tanh")),
    "hardswish": lambda b, x: clamped(b, x, 1.0, scale=float(torch.tensor(1 / 6)), shift=0.5),
    "relu6": lambda b, x: clamped(b, x, 6.0, shift=3.0),
    "gelu": lambda b, x: (x, one_plus(b, b.affine(x, divisor=1.4142), ERF)),
    "gelu tanh": tanh_form,
    "sign": lambda b, x: (b.activation(x, "leaky_relu", -1.0), b.activation(x, SIGN)),
}
LOOKALIKES = {
    "shifted": lambda b, x: sigmoid_of(b, x, shift=1e-6),
    "centred": lambda b, x: sigmoid_of(b, x, center=1e-6),
    "under a root": lambda b, x: sigmoid_of(b, x, divisor=1.0, eps=1e-6),
    "another source": lambda b, x: (b.activation(x, "tanh"), b.activation(x, "sigmoid")),
    "no softplus": lambda b, x: (x, b.activation(b.activation(x, "relu"), "tanh")),
    "another ceiling": lambda b, x: clamped(b, x, 1.000001, scale=0.25, shift=0.5),
    "a divided line": lambda b, x: clamped(b, x, 1.0, scale=0.25, divisor=1.000001, shift=0.5),
    "a steeper relu6": lambda b, x: clamped(b, x, 6.0, scale=1.000001, shift=3.0),
    "a scaled erf": lambda b, x: (x, one_plus(b, x, ERF, scale=1.000001)),
    "a scaled tanh": lambda b, x: tanh_form(b, x, scale=1.000001),
    "another cubic": lambda b, x: tanh_form(b, x, cubic=0.04472),
    "a cubic that underflows": underflowing_cubic,
    "another leak": lambda b, x: (b.activation(x, "leaky_relu", -0.5), b.activation(x, SIGN)),
    "another size": lambda b, x: (b.activation(b.add(x, x), "leaky_relu", -1.0), b.activation(x, SIGN)),
}


@pytest.mark.parametrize("name", GATES)
def test_a_gated_product_is_the_function_as_written(name):
    network = build((2,), lambda b, x: gates.self_gated(b, *GATES[name](b, x)))
    torch.testing.assert_close(network(X), torch.mul(*GATES[name](Eager(), X)), rtol=0, atol=1e-13)
    assert bool(network.graph.assumptions) == (name == "gelu tanh")


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_product_that_resembles_a_gate_is_left_alone(name):
    builder = Builder((2,))
    assert gates.self_gated(builder, *LOOKALIKES[name](builder, builder.input)) is None


def test_a_hard_gate_s_slope_is_not_rounded():
    builder = Builder((2,))
    assert gates.self_gated(builder, *clamped(builder, builder.input, 1.0, scale=0.1, shift=0.5)) is None


def summed(b, x, weights=(1.0, 1.0), bias=None, **line):
    return b.dense(b.affine(b.multiply(x, x), **line), floats([weights]), bias)


ROOTS = {
    "a length": lambda b, x: b.affine(summed(b, x, scale=3.0, divisor=7.0), divisor=2.0, shift=0.1),
    "one entry": lambda b, x: b.dense(b.multiply(x, x), floats([[1.0, 1.0], [0.0, 1.0]])),
    "weighted": lambda b, x: summed(b, x, (1.0, 1.5)),
    "biased": lambda b, x: summed(b, x, bias=floats([1e-6])),
    "shifted inside": lambda b, x: summed(b, x, shift=1e-6),
    "centred": lambda b, x: summed(b, x, center=-1e-6),
    "under a root": lambda b, x: summed(b, x, divisor=1.0, eps=1e-6),
    "no square": lambda b, x: b.multiply(x, b.activation(x, "tanh")),
}


@pytest.mark.parametrize("name", ROOTS)
def test_a_root_is_exact_and_only_that_of_a_sum_of_squares_is_a_length(name):
    network = build((2,), lambda b, x: spelled_norms.square_root(b, ROOTS[name](b, x)))
    torch.testing.assert_close(network(X), ROOTS[name](Eager(), X).sqrt(), rtol=0, atol=1e-13)
    is_length = any(isinstance(node.op, Length) for node in network.graph.nodes)
    assert is_length == (name in ("a length", "one entry"))


def test_a_padded_square_adds_nothing_to_a_length():
    def body(b, x):
        return lengths.root(b, layers.pad(b, b.multiply(x, x), [(1, 0)], "constant"))

    assert build((2,), body)(floats([[3.0, -4.0]])).tolist() == [[0, 3, 4]]


def test_attention_with_two_masks_and_shared_heads():
    x, keep = torch.randn(1, 4, 3, 2).double(), torch.ones(3, 3).tril() > 0
    bias = floats([[0.0, 1, 2], [-math.inf, 1, 2], [0, 1, 2]])

    def body(b, x):
        shared = b.rearrange(x, lambda positions: positions[:2])
        return attention.attend(b, x, shared, shared, masks=(keep, bias))

    shared, mask = x[:, :2], bias + keep.log()
    expected = nn.functional.scaled_dot_product_attention(x, shared, shared, mask, enable_gqa=True)
    torch.testing.assert_close(build((4, 3, 2), body)(x), expected.flatten(1), rtol=0, atol=1e-13)


def test_mean_and_std_are_taken_as_typed():
    network = build((2, 1), lambda b, x: layers.normalize_input(b, [0.1, 0.2], [0.3]))
    torch.testing.assert_close(network(X[..., None]), (X - floats([0.1, 0.2])) / 0.3, rtol=0, atol=1e-13)


REFUSED = {
    "a std below 0": lambda b, x: layers.normalize_input(b, None, [-1.0]),
    "a NaN weight": lambda b, x: b.dense(x, floats([[math.nan, 1]])),
    "an infinite weight": lambda b, x: b.dense(x, floats([[math.inf, 1]])),
    "a gain that underflows": lambda b, x: b.affine(x, scale=1e-200, divisor=1e200),
    "a gain that overflows": lambda b, x: b.affine(x, divisor=0.0),
    "crossed limits": lambda b, x: b.activation(x, "clamp", 1.0, 0.0),
    "a norm without eps": lambda b, x: b.normalize(x, 0.0, True),
    "a length less eps": lambda b, x: b.length(x, -1e-9),
    "a masked logarithm": lambda b, x: b.softmax(x, 0, True, torch.tensor([True, False])),
    "an empty row": lambda b, x: b.softmax(x, 0, False, torch.tensor([False, False])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_builder_refuses_what_the_lemmas_exclude(name):
    with pytest.raises(UnsupportedModel):
        build((2,), REFUSED[name])


def test_training_on_does_not_change_a_graph():
    weight = floats([[1.0]])
    graph = build((1,), lambda b, x: b.dense(x, weight)).graph
    weight += 1
    assert evaluate(graph, floats([[1.0]])) == 1


def test_a_user_s_constant_is_rounded_up():
    assert 1.0000001 <= traced(layer_of(torch.tanh, 1.0000001)).graph.nodes[-1].op.lipschitz <= 1.00001


def test_a_user_s_layer_is_known_by_its_weights_and_buffers():
    def fingerprint(weight, buffer):
        layer = layer_of(torch.tanh)
        layer.weight, layer.buffer = nn.Parameter(torch.tensor(weight)), nn.Buffer(torch.tensor(buffer))
        return traced(layer).graph.nodes[-1].op.fingerprint

    assert len({fingerprint(1.0, 1.0), fingerprint(2.0, 1.0), fingerprint(1.0, 2.0)}) == 3
