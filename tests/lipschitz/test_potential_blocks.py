"""Transposed convolutions in frequency form, and the bound of 1 for CPL and SLL blocks."""

import pytest
import torch
import torch.nn.functional as F

from certgsvd.core.ellipsoids.check import check
from certgsvd.core.ellipsoids.relaxation import relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import kernels, linear
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.radii.routes import CONSTANTS, FORM
from certgsvd.frontends import layers
from certgsvd.options import Effort, Method
from certgsvd.search.attack.rounds import attack
from tests.crown.passes import ranges_on
from tests.lipschitz.ellipsoid_helpers import assert_holds, block_bound, proved, searched, slopes_in, whole
from tests.nets import build, jacobian
from tests.radii.single_routes import best_radii, query_of


def geometry(rank, margin, gap=1, groups=1, step=1):
    return {"stride": [step] * rank, "dilation": [gap] * rank, "margins": [margin] * rank, "groups": groups}


def by_peak(kernel):
    symbols = torch.fft.fft2(kernel, (64, 64)).permute(2, 3, 0, 1)
    return (1.001 * torch.linalg.matrix_norm(symbols, 2).max()).square().expand(len(kernel))


def by_row_sums(kernel):
    return F.conv2d(kernel, kernel, padding=kernel.shape[-1] - 1).abs().sum((1, 2, 3))


def block(builder, x, kernel, diagonal, margin, bias=None, activation=("relu",)):
    options = geometry(kernel.ndim - 2, (margin, margin))
    hidden = builder.activation(layers.conv(builder, x, kernel, bias, **options), *activation)
    hidden = builder.affine(hidden, scale=-2.0, divisor=diagonal.view(-1, *[1] * (kernel.ndim - 2)))
    return builder.add(x, layers.conv_transpose(builder, hidden, kernel, None, **options))


def stack(shape, diagonal, inner=4, taps=3, margin=1, depth=2, activation=("relu",)):
    def body(builder, x):
        for kernel in torch.randn(depth, inner, shape[0], taps, taps, dtype=torch.float64):
            x = block(builder, x, kernel, diagonal(kernel), margin, -torch.rand(inner), activation)
        return x

    return build((1, *shape), body)


@pytest.mark.parametrize("margin", [(0, 0), (1, 2), (5, 0), (1, -1)])
@pytest.mark.parametrize(("rank", "gap", "groups"), [(1, 2, 2), (2, 1, 1), (2, 2, 2), (3, 1, 2)])
def test_a_transposed_convolution_of_stride_one_is_a_convolution(rank, gap, groups, margin):
    weight, options = torch.randn(4, 3, *(3, 2, 2)[:rank]), geometry(rank, margin, gap, groups)
    graph = build(
        (1, 4, *[6] * rank), lambda b, x: layers.conv_transpose(b, x, weight, None, **options)
    ).graph
    x = torch.randn(1, *graph.input.shape, dtype=torch.float64)
    expected = linear.forward(graph.output, x)
    assert torch.allclose(linear.forward(kernels.as_convolution(graph.output), x), expected)
    on_grid = relax(graph, whole(graph, graph.output.index), {}).graph.output
    padded = x.new_zeros(1, *on_grid.input_shapes[0])
    padded[tuple(map(slice, x.shape))] = x
    assert torch.allclose(linear.forward(on_grid, padded)[tuple(map(slice, expected.shape))], expected)


def test_a_strided_transposed_convolution_has_no_frequency_form():
    options = geometry(1, (0, 0), step=2)
    graph = build(
        (1, 1, 4), lambda b, x: layers.conv_transpose(b, x, torch.ones(1, 1, 3), None, **options)
    ).graph
    with pytest.raises(ProofFailure, match="no frequency form"):
        relax(graph, whole(graph, graph.output.index), {})


@pytest.mark.parametrize(("taps", "margin"), [(3, 1), (2, 0), (3, 2)])
@pytest.mark.parametrize("share", [1, 0.2])
def test_one_section_through_several_blocks(taps, margin, share):
    network = stack((2, 4, 5), lambda kernel: share * by_row_sums(kernel), taps=taps, margin=margin)
    graph = network.graph
    ellipsoid = searched(relax(graph, whole(graph, graph.output.index), {}), 60)
    assert_holds(ellipsoid, *slopes_in(network, EVERYWHERE))
    assert share < 1 or float(ellipsoid.radius) < 1.01


@pytest.mark.parametrize("diagonal", [by_peak, by_row_sums])
@pytest.mark.parametrize(
    "options",
    [
        {"depth": 12},
        {"inner": 12, "taps": 5, "margin": 2},
        {"margin": 0},
        {"activation": ("leaky_relu", 0.2)},
    ],
)
def test_convolutional_blocks_get_one(diagonal, options):
    graph = stack((6, 24, 24), diagonal, **options).graph
    proof, notes = proved(graph)
    # There are inputs on which every unit is off, or all are on and K has a kernel.
    assert 0.999 < float(proof.upper) < 1.001 and not notes and float(block_bound(graph)) > 1.5
    assert check(graph, {}, proof.evidence).upper == proof.upper


def test_blocks_get_one_on_a_box():
    graph = stack((6, 24, 24), by_peak).graph
    assert float(proved(graph, ranges_on(graph, Domain(0.0, 0.01)))[0].upper) < 1.001


def test_the_quadratic_form_of_blocks_gives_radii_that_no_attack_beats():
    def body(builder, x):
        for kernel in torch.randn(2, 4, 4, 3, 3, dtype=torch.float64):
            x = block(builder, x, kernel, by_peak(kernel), 1, -torch.rand(4))
        return builder.dense(builder.reshape(x, (x.size,)), torch.randn(2, x.size) / 32)

    network, x = build((1, 4, 16, 16), body), torch.randn(3, 1, 4, 16, 16, dtype=torch.float64)
    query = query_of(network, 2, "real", method=Method.ELLIPSOID)
    assert any(section.handover > section.start for section in query.constants.proof.evidence.sections)
    labels, ceiling = query.classifier.predict(x), torch.full((3,), 100.0, dtype=torch.float64)
    plain, radii = (best_radii(query, route, x, labels, ceiling) for route in (CONSTANTS, FORM))
    _, distances = attack(
        network, query.classifier, x, labels, norm=2, domain=query.domain, effort=Effort.FAST, seed=0,
        indices=torch.arange(3),
    )  # fmt: skip
    assert (plain < radii).all() and (radii < distances).all() and (radii > 0.8 * distances).all()


def test_dense_blocks_get_one_with_dead_units():
    def body(builder, x):
        for weight in torch.randn(3, 24, 16, dtype=torch.float64):
            weight[0] = 0
            hidden = builder.activation(builder.dense(x, weight, -torch.ones(24)), "relu")
            hidden = builder.affine(hidden, scale=-2.0, divisor=(weight @ weight.T).abs().sum(1) + 1e-9)
            x = builder.add(x, builder.dense(hidden, weight.T))
        return x

    assert 1 <= float(proved(build((1, 16), body).graph)[0].upper) < 1.0001


@pytest.mark.parametrize("excess", [1.0, 1.02, 1.5])
def test_a_block_whose_diagonal_is_too_small_gets_its_true_constant(excess):
    """With every unit on, the block is I − 2·excess·KᵀK for an orthogonal K."""
    kernel = torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q[..., None]

    def body(builder, x):
        return block(builder, x, kernel, torch.ones(4, dtype=torch.float64) / excess, 0, torch.ones(4))

    exact = torch.linalg.matrix_norm(jacobian(build((1, 4, 2), body), torch.zeros(1, 4, 2).double()), 2)
    assert exact <= float(proved(build((1, 4, 2048), body).graph)[0].upper) <= exact * (1.001 + excess - 1)


def test_a_search_that_beats_the_blocks_is_kept():
    """The last layer is steep only off the line that the first layer and the block keep to."""

    def body(builder, x):
        x = builder.dense(x, torch.tensor([[1.0], [0.0]]))
        hidden = builder.activation(builder.dense(x, torch.tensor([[1.0, 0.0]])), "relu")
        x = builder.add(x, builder.dense(hidden, torch.tensor([[-1.0], [0.0]])))
        return builder.dense(x, torch.tensor([[1.0, 9.0]]))

    assert 1 <= float(proved(build((1, 1), body).graph)[0].upper) < 1.01
