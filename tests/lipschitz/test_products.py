"""Rules for products and attention, against Jacobians that an ascent makes as steep as it can."""

import math

import pytest
import torch

import certgsvd
from certgsvd import Domain
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import walk
from certgsvd.core.lipschitz.magnitudes import magnitudes
from tests.nets import build, jacobian

BOX = Domain(low=-1.0, high=1.0)


def part(builder, x, index):
    return builder.rearrange(x, lambda positions: positions[index])


def transposed(builder, x):
    return builder.rearrange(x, lambda positions: positions.mT)


def attend(builder, queries, keys, values, keep=None, scale=1.0):
    scores = builder.affine(builder.matmul(queries, transposed(builder, keys)), scale=scale)
    return builder.matmul(builder.softmax(scores, -1, keep=keep), values)


def self_attention(length, width=4, keep=None, normed=True, hidden=False):
    weights = torch.randn(3, width, width, generator=torch.Generator().manual_seed(1)) / width**0.5

    def body(builder, x):
        x = builder.affine(builder.normalize(x, 1.0, True), scale=1.5, shift=0.1) if normed else x
        q, k, v = (builder.dense(x, weight) for weight in weights)
        if not hidden:
            return attend(builder, q, k, v, keep, scale=0.5)
        scores = builder.affine(builder.matmul(q, transposed(builder, k)), scale=0.5)
        return builder.matmul(builder.affine(builder.softmax(scores, -1)), v)

    return build((length, width), body)


def blocks(network, **options):
    return certgsvd.lipschitz(network, method="blocks", effort="fast", **options)


def test_a_product_of_inputs_needs_a_box():
    network = build((2,), lambda b, x: b.multiply(part(b, x, slice(1)), part(b, x, slice(1, 2))))
    with pytest.raises(certgsvd.UnsupportedModel, match=r"layer 'layer'.*--box"):
        certgsvd.lipschitz(network)
    assert blocks(network, domain=BOX).upper == pytest.approx(2)
    bound = certgsvd.lipschitz(network, domain=BOX, effort="fast")
    assert 1.4 <= bound.lower <= math.sqrt(2) <= bound.upper <= 1.42
    certgsvd.verify(bound.certificate(), network)


def test_bounded_factors_need_no_box():
    network = build((3,), lambda b, x: b.multiply(b.activation(x, "sigmoid"), b.activation(x, "tanh")))
    assert blocks(network).upper == pytest.approx(1.25)


@pytest.mark.parametrize("method", ["blocks", "ellipsoid"])
def test_the_matrix_rule_is_reached_by_a_square(method):
    network = build((3, 3), lambda b, x: b.matmul(x, x))
    reached = torch.linalg.matrix_norm(jacobian(network, torch.ones(3, 3, dtype=torch.float64)), 2)
    assert reached <= certgsvd.lipschitz(network, domain=BOX, method=method, effort="fast").upper <= 6.01


@pytest.mark.parametrize("operand, length", [(0, 2), (1, 400), (2, 9)])
def test_each_weight_of_the_attention_rule_is_reached(operand, length):
    """Two keys that share the attention reach the first two weights, and one that takes it all the third."""
    signs = torch.tensor([[1.0], [-1.0]], dtype=torch.float64)
    tiny = 1e-4
    fixed = [torch.ones(length, 1) * (operand > 0), signs * (0, 50, 1)[operand - 1], signs]

    def body(builder, x):
        tensors = [
            builder.affine(
                part(builder, x, slice(len(value))), scale=1.0 if i == operand else 0.0, shift=value
            )
            for i, value in enumerate(fixed)
        ]
        return attend(builder, *tensors)

    network = build((length, 1), body)
    reached = torch.linalg.matrix_norm(jacobian(network, torch.zeros(length, 1, dtype=torch.float64)), 2)
    # The key's weight bounds a variance by a mean square, which is exact where Δk has mean 0.
    slack = math.sqrt(2) if operand == 1 else 1
    assert reached <= blocks(network, domain=Domain(low=-tiny, high=tiny)).upper <= 1.001 * slack * reached


@pytest.mark.parametrize("keep", [None, torch.ones(5, 5).tril() > 0, torch.eye(5) > 0])
@pytest.mark.parametrize("normed", [True, False])
def test_no_ascent_passes_the_attention_bound(keep, normed):
    network, domain = self_attention(5, keep=keep, normed=normed), Domain() if normed else BOX
    bound = certgsvd.lipschitz(network, domain=domain, effort="fast")
    steepest = torch.linalg.matrix_norm(jacobian(network, bound.witness.first), 2)
    assert 0.9 * steepest <= bound.lower <= bound.upper and steepest <= bound.upper <= 400 * steepest
    assert sum(block.op == "attention" for block in bound.blocks) == 3
    values = {block.symbol: block.bound for block in bound.blocks}
    for symbol, definition in bound.definitions.items():
        values[symbol] = definition.subs(values)
    assert float(bound.formula.subs(values)) == pytest.approx(float(bound.block_bound))


def test_attention_grows_like_the_root_of_the_length_and_beats_the_generic_rule():
    short, long, generic = (
        blocks(self_attention(*case)).upper for case in ((16,), (256,), (256, 4, None, True, True))
    )
    assert 3 <= long / short <= 4 and long <= generic / 8


def test_magnitudes_hold_on_all_inputs_and_are_reached():
    weight = torch.randn(6, 4, dtype=torch.float64)

    def body(builder, x):
        x = builder.affine(builder.normalize(x, 1e-9, False), scale=2.0)
        return builder.reshape(builder.dense(x, weight, torch.ones(6) / 100), (3, 2, 3))

    graph = build((3, 4), body).graph
    known = magnitudes(graph, {}, set(range(len(graph.nodes))))
    best = torch.cat([weight, torch.linalg.svd(weight).Vh[:1], -torch.linalg.svd(weight).Vh[:1]])
    x = torch.cat([1e3 * torch.randn(500, 3, 4, dtype=torch.float64), best[:, None].expand(-1, 3, -1)])
    for node, value in walk(graph, VALUE_RULES, x):
        assert (known[node.index].low <= value).all() and (value <= known[node.index].high).all()
    assert torch.allclose(value.amax(0), known[node.index].high)
    assert 0.99 <= value.flatten(2).norm(dim=2).max() / float(known[node.index].groups.radius) <= 1


@pytest.mark.parametrize("eps", [0.0, 1e-3])
def test_euclidean_pooling_has_the_constant_one(eps):
    bound = certgsvd.lipschitz(build((2, 3), lambda b, x: b.length(x, eps)), effort="fast")
    assert 0.999 <= bound.lower <= bound.upper == 1


def test_a_mask_that_empties_a_row_is_refused():
    with pytest.raises(certgsvd.UnsupportedModel, match="mask"):
        self_attention(3, keep=torch.ones(3, 3).tril(-1) > 0)
