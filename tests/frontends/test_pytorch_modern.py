"""Attention, gates, recurrence, sorting and lengths against torch itself, and the bounds that they get."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import certgsvd
from certgsvd.core.graph import ops
from certgsvd.core.lipschitz.blocks import compose
from certgsvd.core.lipschitz.products import attention_ending_at
from certgsvd.frontends import einsum, moves, recurrence, sorting
from certgsvd.search.ellipsoids.matrices import block_bounds
from tests.frontends.test_pytorch_ops import Branches, assert_same_function
from tests.frontends.test_pytorch_trace import Apply
from tests.nets import build, jacobian

KEEP = torch.ones(3, 3).tril() > 0
BIAS = torch.where(KEEP, torch.arange(9.0).view(3, 3).double(), -math.inf)


class Using(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def checked(shape, *branches):
    """The Linear's weights make it a float64 model."""
    module = Branches([*branches, nn.Linear(shape[-1], 1)]).double().eval()
    network = certgsvd.trace(module, torch.zeros(1, *shape))
    assert_same_function(network, module, 1e-10)
    return network.graph


def assert_all_attention(graph, count):
    """Every matrix product is one of the two of an attention that the dedicated rule takes."""
    assert sum(bool(attention_ending_at(graph, node)) for node in graph.nodes) == count
    assert sum(isinstance(node.op, ops.MatMul) for node in graph.nodes) == 2 * count


def block_bound(network):
    return float(compose(block_bounds(network.graph, {}))[network.graph.output.index])


def test_attention_written_out():
    def scores(x):
        return x @ x.tanh().mT

    graph = checked(
        (2, 3, 4),
        lambda x: F.scaled_dot_product_attention(x, x.tanh(), x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=KEEP.T, scale=0.3),
        lambda x: F.scaled_dot_product_attention(x.repeat(1, 2, 1, 1), x, x, attn_mask=BIAS, enable_gqa=True),
        lambda x: F.scaled_dot_product_attention(torch.ones_like(x), x, x),
        lambda x: (scores(x) / 2).masked_fill(~KEEP, -math.inf).softmax(-1) @ x,
        lambda x: (scores(x).masked_fill_(~KEEP, -math.inf) * 0.5 + BIAS).softmax(-1) @ x,
        lambda x: torch.where(KEEP, scores(x), -math.inf).flatten(0, 1).softmax(-1).bmm(x.flatten(0, 1)),
        lambda x: torch.einsum("bhqk,bhkd->bqhd", torch.einsum("bhqd,bhkd->bhqk", x, x).softmax(-1), x),
        lambda x: torch.einsum("bkhd,bhqk->bqhd", x, torch.einsum("bkhd,bqhd->bhqk", x, x.tanh()).softmax(3)),
    )
    assert_all_attention(graph, 9)


def test_attention_layers():
    def heads():
        return nn.MultiheadAttention(4, 2, batch_first=True)

    def block(**options):
        return nn.TransformerEncoderLayer(4, 2, 6, batch_first=True, **options)

    causal = nn.Transformer.generate_square_subsequent_mask(3, dtype=torch.float64)
    graph = checked(
        (3, 4),
        Using(heads(), lambda layer, x: layer(x, x, x, attn_mask=BIAS)[0]),
        Using(heads(), lambda layer, x: layer(x[:, :2], x, x.tanh(), need_weights=False)[0]),
        block(norm_first=True, activation="gelu"),
        Using(nn.TransformerEncoder(block(), 1), lambda layer, x: layer(x, causal)),
    )
    assert_all_attention(graph, 4)


def test_gates_powers_and_lengths():
    token, weights = torch.randn(1, 1, 4, 4).double(), torch.randn(2, 4, 4).double()
    checked(
        (2, 4, 4),
        lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x: torch.cat([token.expand(len(x), -1, -1, -1), x], 1) + token,
        nn.GLU(1),
        lambda x: F.silu(x[:, 0]) * x[:, 1],
        lambda x: x**3 + x.square() + x**1,
        lambda x: x @ weights,
        lambda x: x.masked_fill(token > 0, -1e9).softmax(-1),
        nn.LPPool2d(2, 2),
        nn.LPPool2d(2, (3, 2), stride=1),
        lambda x: x.norm(dim=(1, 3)),
        lambda x: (F.avg_pool2d(x * x, 3, 2, 1) * 9 + 1e-3).sqrt(),
        lambda x: x.square().mean(1).sqrt(),
    )


def test_self_gated_products_are_activations_and_need_no_box():
    graph = checked(
        (5,),
        lambda x: x * x.sigmoid(),
        lambda x: torch.sigmoid(1.702 * x) * x,
        lambda x: x * F.softplus(x, threshold=50).tanh(),
        lambda x: x * F.relu6(x + 3) / 6,
        lambda x: x * F.hardsigmoid(x),
        lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    )
    assert not any(isinstance(node.op, ops.PRODUCTS) for node in graph.nodes)


def test_recurrent_layers_and_cells():
    def everything(layer, x):
        outputs, state = layer(x)
        state = state if isinstance(state, tuple) else (state,)
        return torch.cat([outputs.flatten(1), *(part.transpose(0, 1).flatten(1) for part in state)], 1)

    def from_first_step(layer, x):
        return layer(x.transpose(0, 1), x[None, :, 0])[0].transpose(0, 1)

    checked(
        (3, 2),
        Using(nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True), everything),
        Using(nn.LSTM(2, 3, batch_first=True, proj_size=2, bias=False), everything),
        Using(nn.GRU(2, 3, 2, batch_first=True, bidirectional=True, dropout=0.5), everything),
        Using(nn.RNN(2, 3, batch_first=True, nonlinearity="relu"), everything),
        Using(nn.RNN(2, 2), from_first_step),
        Using(nn.LSTMCell(2, 3), lambda cell, x: cell(x[:, 1], cell(x[:, 0]))[1]),
        Using(nn.GRUCell(2, 2), lambda cell, x: cell(x[:, 1], x[:, 0])),
        Using(nn.RNNCell(2, 2), lambda cell, x: cell(x[:, 1], torch.ones_like(x[:, 0]))),
    )


def test_the_last_step_is_read_without_the_others():
    layer = Using(nn.GRU(2, 3, batch_first=True), lambda gru, x: gru(x)[0][:, -1]).eval()
    graph = certgsvd.trace(layer, torch.zeros(1, 4, 2)).graph
    assert not any(isinstance(node.op, ops.Concat) for node in graph.nodes)


def test_a_sequence_past_the_limit_is_refused():
    with pytest.raises(certgsvd.UnsupportedModel, match="--input-shape"):
        build((recurrence.MAX_STEPS + 1, 1), lambda b, x: recurrence.steps_of(b, x, 0))


def test_maxima_and_sorting():
    checked(
        (2, 5),
        lambda x: torch.maximum(x, x.tanh()[:, :1]),
        lambda x: x.amin((1, 2)) + x.min(2).values[:, 0] + x.amax(1)[:, 0],
        lambda x: torch.stack(x.aminmax(dim=1), 1),
        lambda x: x.sort(descending=True).values,
        lambda x: x.topk(2, largest=False).values,
        lambda x: torch.cat([x.relu(), (-x).relu()], 2),
        lambda x: torch.cat([x.relu(), (-2 * x).relu()], 2),
    )


@pytest.mark.parametrize("length", range(1, 11))
def test_the_sorting_network_sorts_every_row_of_zeros_and_ones(length):
    """By the 0-1 principle, it then sorts every row."""
    x = torch.tensor(list(itertools.product((0.0, 1.0), repeat=length)), dtype=torch.float64)
    assert torch.equal(build((length,), lambda b, x: sorting.sort(b, x, 0))(x), x.sort().values)


def test_sorting_and_l2_pooling_have_the_constant_one():
    def max_min(x):
        a, b = x.chunk(2, 1)
        return torch.cat([torch.max(a, b), torch.min(b, a)], 1)

    def interleaved(x):
        return torch.stack([torch.max(x[:, ::2], x[:, 1::2]), torch.min(x[:, ::2], x[:, 1::2])], 2).flatten(1)

    layers = [
        Apply(max_min),
        Apply(interleaved),
        Apply(lambda x: x.view(-1, 2, 3).sort().values),
        Apply(lambda x: torch.cat([x.relu(), (-x).relu()], 2)),
        nn.LPPool1d(2, 2),
    ]
    network = certgsvd.trace(nn.Sequential(*layers), torch.zeros(1, 6))
    reached = torch.linalg.matrix_norm(jacobian(network, torch.randn(6, dtype=torch.float64)), 2)
    assert 1 - 1e-9 <= reached <= block_bound(network) <= 1 + 1e-6


def test_an_ellipsoid_passes_through_a_sorted_pair():
    """Each pair keeps its own scale, which a product of norms forgets."""
    scales = torch.tensor([[10.0], [0.1]])
    network = build(
        (2, 2), lambda b, x: b.affine(sorting.sort(b, b.affine(x, scale=scales), 1), divisor=scales)
    )
    assert block_bound(network) > 99
    assert 1 <= certgsvd.lipschitz(network, effort="fast").upper <= 1.02


@pytest.mark.parametrize("constant", [None, 0, 1])
@pytest.mark.parametrize(
    "equation",
    [
        "ij,jk",
        "bij,bjk->kbi",
        "...ij,...kj->...ik",
        "ij,ij->",
        "i,jk->kij",
        "bij,j->b",
        "ij,ik,jk->k",
        "bi,bi->bi",
    ],
)
def test_einsum(equation, constant):
    lengths = {"b": 2, "i": 3, "j": 4, "k": 5, ".": 2}
    sides = equation.replace("...", ".").partition("->")[0].split(",")
    x = torch.randn(120, dtype=torch.float64)
    places = [torch.randint(120, [lengths[letter] for letter in side]) for side in sides]

    def body(builder, value):
        operands = [
            x[p] if i == constant else moves.take(builder, value, p + 1) for i, p in enumerate(places)
        ]
        return einsum.einsum(builder, equation, operands)

    network, expected = build((120,), body), torch.einsum(equation, *(x[p] for p in places))
    assert network.graph.output.shape == expected.shape
    assert torch.allclose(network(x[None])[0], expected.flatten(), rtol=1e-12, atol=1e-12)


def test_parametrised_weights_are_those_of_eval_mode():
    wrappers = [nn.utils.spectral_norm, parametrizations.spectral_norm, parametrizations.orthogonal]
    module = nn.Sequential(
        *(wrap(nn.Linear(4, 4)) for wrap in wrappers), parametrizations.weight_norm(nn.Linear(4, 2))
    )
    optimiser, x = torch.optim.SGD(module.parameters(), 0.1), torch.randn(8, 4)
    module(x).square().sum().backward()
    optimiser.step()
    with pytest.raises(certgsvd.UnsupportedModel, match=r"layer '0'.*\.eval\(\)"):
        certgsvd.trace(module, x)
    graph = certgsvd.trace(module.eval(), x).graph
    module(x)
    certified = [node.op.weight for node in graph.nodes if isinstance(node.op, ops.Dense)]
    for weight, layer in zip(certified, module, strict=True):
        assert torch.equal(weight, layer.weight.double())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.masked_fill(~KEEP, -math.inf), "sets some of it to −inf"),
        (lambda x: (-2 * x.masked_fill(~KEEP, -math.inf)).softmax(-1), "right before the softmax"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=~KEEP), "keep an entry of each row"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "random"),
        (lambda x: x**17, "power"),
        (lambda x: x.norm(p=3, dim=1), "order 3"),
        (lambda x: x.sort().indices, "indices"),
        (torch.erf, "GELU"),
    ],
)
def test_refusals(function, cause):
    with pytest.raises(certgsvd.UnsupportedModel, match=cause):
        certgsvd.trace(Apply(function), torch.zeros(1, 3, 3))
