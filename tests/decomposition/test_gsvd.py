import math

import pytest
import torch

import certgsvd
from tests.nets import build, mlp, random_layers


@pytest.fixture
def network():
    return mlp(*random_layers(6, 12, 12, 4), kind="gelu")


@pytest.fixture(params=["ellipsoid", "gains"])
def decompose(request):
    return lambda *arguments, **options: certgsvd.gsvd(
        *arguments, construction=request.param, effort="fast", **options
    )


def inputs(count=50, size=6):
    return (
        torch.randn(count, size, dtype=torch.float64)
        * torch.logspace(-3, 3, count, dtype=torch.float64)[:, None]
    )


def test_reproduces_the_function_and_the_norm_and_inverts(network, decompose):
    anchor, x = torch.randn(6, dtype=torch.float64), inputs()
    svd = decompose(network, anchor=anchor)
    v, y = svd.lift(x), network(x)
    assert v.shape == (50, 10) and (svd.sigma.diff() <= 0).all()
    assert ((svd.output(v) - y).norm(dim=1) <= 1e-10 * y.norm(dim=1)).all()
    assert torch.allclose(network(anchor[None]) + v @ (svd.U @ svd.Sigma).T, y, rtol=1e-10, atol=1e-12)
    assert torch.allclose(v.norm(dim=1), (x - anchor).norm(dim=1), rtol=1e-10, atol=0)
    assert torch.allclose(svd.unlift(v), x, rtol=1e-10, atol=1e-12)
    assert torch.allclose(svd.U.T @ svd.U, torch.eye(4, dtype=torch.float64), atol=1e-13)


def test_the_papers_example():
    svd = certgsvd.gsvd(mlp([[[0, 0.5], [10.0, 0]]]), slack=0.1, construction="gains")
    assert svd.sigma.tolist() == pytest.approx([14.907, 0.745], abs=5e-4)
    assert svd.U.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("slack", [0.01, 0.5])
def test_distances_stay_within_the_distortion(network, decompose, slack):
    svd, x = decompose(network, slack=slack), inputs(400)
    near = x + 1e-3 * inputs(400)
    ratios = (svd.lift(x) - svd.lift(near)).norm(dim=1) / (x - near).norm(dim=1)
    low, high = svd.distortion
    assert low <= ratios.min() and ratios.max() <= high
    assert low < math.sqrt(slack) < low * (1 + 1e-12) and high == pytest.approx(math.sqrt(4 / slack - 3))


def test_one_output_uses_all_its_room(decompose):
    svd = decompose(mlp([[[3.0, 4.0]]]), slack=0.19)
    assert 0.9 - 1e-6 <= svd.lift([[0.6, 0.8]])[0, 0] <= 0.9
    assert svd.sigma[0] >= 5 / 0.9


def test_no_nan_at_or_beside_the_anchor(decompose):
    weights, biases = random_layers(6, 12, 4)
    weights[1][2], biases[1] = 0, biases[1] + 1e6
    anchor = torch.ones(6, dtype=torch.float64)
    svd = decompose(mlp(weights, biases), anchor=anchor)
    x = (anchor + torch.tensor([0, 1e-15, 1e-12, 1e-9, 1], dtype=torch.float64)[:, None]).requires_grad_()
    v = svd.lift(x)
    assert torch.allclose(v.norm(dim=1), (x - anchor).norm(dim=1), rtol=1e-10, atol=0)
    assert torch.equal(svd.unlift(v)[0], anchor) and not v[0].any()
    assert torch.autograd.grad(svd.unlift(v).sum() + v.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_extreme_inputs_keep_their_norm(network, decompose, size):
    v = decompose(network).lift(torch.full((1, 6), size, dtype=torch.float64))
    assert float((v / size).norm()) == pytest.approx(math.sqrt(6))


def test_a_constant_function(decompose):
    svd = decompose(build((2,), lambda b, x: b.affine(x, scale=0.0, shift=3.0)))
    assert svd([[1.0, 2.0]]).tolist() == [[3, 3]] and 0 < svd.sigma[0] < 1e-100


def test_gradients_are_those_of_the_function(network, decompose):
    svd = decompose(network)
    assert torch.autograd.gradcheck(svd.lift, torch.randn(2, 6, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda net: certgsvd.gsvd(net, slack=0), "--slack"),
        (lambda net: certgsvd.gsvd(net, slack=math.nan), "--slack"),
        (lambda net: certgsvd.gsvd(net, anchor=torch.zeros(5)), "shape"),
        (lambda net: certgsvd.gsvd(net).lift(torch.zeros(6)), "shape"),
        (lambda net: certgsvd.gsvd(net).lift(torch.full((1, 6), math.nan)), "NaN"),
        (lambda net: certgsvd.gsvd(mlp([torch.tensor([[1e30]])] * 12)), "float64's range"),
    ],
)
def test_refusals(network, call, message):
    with pytest.raises(certgsvd.InputError, match=message):
        call(network)


@pytest.mark.parametrize(
    "outputs, rank, size", [(4, 4, 9), (9, 4, 4), (12, 3, 20), (1, 1, 1), (100, 60, 784)]
)
def test_a_linear_model_gets_its_singular_values(outputs, rank, size):
    left, right = (torch.randint(-9, 10, shape).double() + 0.5 for shape in ((outputs, rank), (rank, size)))
    exact = torch.nn.functional.pad(torch.linalg.svdvals(left @ right), (0, max(outputs - size, 0)))
    two_layers = build((size,), lambda b, x: b.dense(b.dense(x, right), left))
    for network in (mlp([left @ right]), two_layers):
        found = certgsvd.gsvd(network, slack=0.2).sigma * math.sqrt(0.8)
        assert (found >= exact).all() and (found[rank:] <= 1e-6 * exact[0]).all()
        assert torch.allclose(found[:rank], exact[:rank], rtol=1e-6, atol=0)


def test_a_local_gsvd_is_smaller_and_keeps_to_its_domain(network, decompose):
    domain = certgsvd.Domain(low=1.0, high=1.1)
    svd, x = decompose(network, domain=domain), 1 + torch.rand(20, 6, dtype=torch.float64) / 10
    assert svd.sigma[0] < 0.9 * decompose(network).sigma[0] and svd.anchor.tolist() == [1.05] * 6
    assert torch.allclose(svd(x), network(x), rtol=1e-10, atol=1e-13)
    with pytest.raises(certgsvd.InputError, match="outside the domain"):
        svd.lift(x - 1)
    with pytest.raises(certgsvd.InputError, match="anchor lies outside"):
        decompose(network, torch.zeros(6), domain=domain)


def test_the_ellipsoid_beats_the_gains_fivefold(corpus):
    network = certgsvd.load(corpus / "mnist_256x2.onnx")
    assert (
        5 * certgsvd.gsvd(network, effort="fast").sigma[0]
        <= certgsvd.gsvd(network, construction="gains").sigma[0]
    )


def test_separate_branches_keep_their_own_gains():
    def body(builder, x):
        first, second = (builder.rearrange(x, lambda positions, i=i: positions[i, None]) for i in (0, 1))
        branches = (builder.activation(first, "tanh"), 10.0), (builder.activation(second, "relu"), 0.5)
        return builder.concat([builder.affine(branch, scale=gain) for branch, gain in branches], 0)

    svd = certgsvd.gsvd(build((2,), body), construction="gains")
    assert svd.sigma.tolist() == pytest.approx([14.907, 0.745], abs=5e-4)
