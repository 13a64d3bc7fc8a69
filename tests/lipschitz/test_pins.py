"""Pinned inputs cost nothing, and a pinned decimal stays pinned."""

import math
from fractions import Fraction

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import Domain, InputError, InvalidCertificate
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.graph.evaluate import VALUE_RULES, evaluate
from certgsvd.core.graph.graph import walk
from certgsvd.core.lipschitz.pins import with_pins
from certgsvd.core.lipschitz.witness import proved_slope
from certgsvd.gate.vacuity import require_two_points
from certgsvd.search.cost import pass_cost
from certgsvd.search.folding import FreeInputs
from tests.nets import build, jacobian, mlp, random_layers

FAST = {"effort": "fast"}
ULP = 2.0**-52


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def around(x, positions, reach):
    free = torch.zeros(x.numel(), dtype=torch.float64).index_fill(0, torch.tensor(positions), reach)
    return Domain(x - free.view_as(x), x + free.view_as(x))


def decimals(folder, *ends):
    lines = (f"(declare-const X_{i} Real)(assert (<= {a} X_{i} {b}))" for i, (a, b) in enumerate(ends))
    (folder / "box.vnnlib").write_text("".join(lines))
    return certgsvd.read_vnnlib(folder / "box.vnnlib", (len(ends),))


class Sliced(nn.Module):
    def forward(self, x):
        return x[:, :1] + 100 * x[:, 1:]


@pytest.fixture(scope="module")
def sliced():
    return certgsvd.trace(Sliced().eval(), torch.zeros(1, 2))


@pytest.fixture(scope="module")
def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 3, 3), nn.Tanh()]
    return certgsvd.trace(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 2)).eval(), torch.zeros(1, 1, 12, 12)
    )


@pytest.mark.parametrize("method", ["blocks", "ellipsoid", "sdp"])
@pytest.mark.parametrize("value", ["0", "0.1"])
def test_a_pinned_input_does_not_count(sliced, method, value, tmp_path):
    bound = certgsvd.lipschitz(
        sliced, domain=decimals(tmp_path, (-5, 5), (value, value)), method=method, **FAST
    )
    assert 1 - 1e-9 < bound.lower <= 1 <= bound.upper < 1 + 1e-6
    certgsvd.verify(bound.certificate(), sliced)


@pytest.mark.parametrize("construction", ["ellipsoid", "gains"])
def test_the_gsvd_is_that_of_the_free_columns(construction, tmp_path):
    network = mlp([torch.tensor([[3.0, 0.0, 100.0], [0.0, 2.0, -50.0]])])
    domain = decimals(tmp_path, (-1, 1), (-1, 1), (0.3, 0.3))
    svd = certgsvd.gsvd(network, domain=domain, construction=construction, slack=1e-9, **FAST)
    assert torch.allclose(svd.sigma, doubles(3, 2) * (2**0.5 if construction == "gains" else 1), rtol=1e-6)
    x = doubles([0.5, -0.25, 0.3])
    assert torch.allclose(svd(x), network(x))
    certgsvd.verify(svd.certificate(), network)


def test_a_pinned_input_has_no_gain_through_an_activation():
    network = build((2,), lambda b, x: b.activation(x, "tanh"))
    svd = certgsvd.gsvd(network, domain=around(doubles(0, 0), [1], 1), construction="gains", slack=0.5)
    assert 2 <= svd.sigma[0] < 2.001 and svd.sigma[1] < 1e-6 and svd.U[1, 0] == 1


def test_thousands_of_pinned_inputs_cost_neither_tightness_nor_search():
    torch.manual_seed(0)
    weights, biases = random_layers(5376, 12, 12, 2)
    x, positions = torch.rand(5376, dtype=torch.float64), list(range(7, 5376, 430))
    weights[0] *= 10
    rest = x.index_fill(0, torch.tensor(positions), 0)
    wide, domain = mlp(weights, biases, "tanh"), around(x, positions, 0.5)
    narrow = mlp(
        [weights[0][:, positions], *weights[1:]], [biases[0] + weights[0] @ rest, *biases[1:]], "tanh"
    )
    found = certgsvd.lipschitz(wide, domain=domain, **FAST)
    wanted = certgsvd.lipschitz(narrow, domain=Domain(x[positions] - 0.5, x[positions] + 0.5), **FAST)
    assert (found.lower, found.upper) == pytest.approx((wanted.lower, wanted.upper), rel=5e-3)
    free = FreeInputs.of(wide.graph, domain.fitted((5376,)))
    assert pass_cost(free.graph) < 1.5 * pass_cost(narrow.graph)
    assert torch.allclose(evaluate(free.graph, x[None, positions] + 0.1), narrow(x[None, positions] + 0.1))


def test_the_entries_that_move_are_those_that_differ():
    def body(b, x):
        mixed = b.activation(
            b.dense(x, doubles([1, 0, -1], [0, 1, 0], [-1, 0, 0], [0, 5e-324, 0]), None), "tanh"
        )
        return b.multiply(mixed, b.dense(x, doubles([0, 1, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0]), None))

    graph = with_pins(build((3,), body).graph, around(doubles(1, 2, 3), [0, 2], 1).fitted((3,)))
    for node, values in walk(graph, VALUE_RULES, doubles([1, 2, 3], [0.5, 2, 3.75])):
        assert node.moving.tolist() == values.diff(dim=0).flatten().nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("reach", "looseness"), [(1e-7, 1.6), (0.5, 4)])
def test_a_few_pixels_of_a_convolutional_net(convolutional, reach, looseness):
    torch.manual_seed(1)
    x, positions = torch.rand(1, 12, 12, dtype=torch.float64), [0, 13, 143]
    domain = around(x, positions, reach)
    bound = certgsvd.lipschitz(convolutional, domain=domain, **FAST)
    points = domain.low + (domain.high - domain.low) * torch.rand(10, 1, 12, 12)
    steepest = max(torch.linalg.matrix_norm(jacobian(convolutional, p)[:, positions], 2) for p in points)
    assert 0.99 * steepest <= bound.lower <= bound.upper and steepest <= bound.upper < looseness * steepest
    assert sum(map(torch.numel, bound.proof.evidence.multipliers.values())) < 80
    certgsvd.verify(bound.certificate(), convolutional)


def test_a_potential_block_keeps_its_constant():
    torch.manual_seed(0)
    weight = torch.randn(6, 8, dtype=torch.float64) * (torch.arange(6)[:, None] > torch.arange(8) - 3)
    back = -2 * weight.T / torch.linalg.matrix_norm(weight, 2) ** 2
    network = build(
        (8,), lambda b, x: b.add(x, b.dense(b.activation(b.dense(x, weight, None), "relu"), back, None))
    )
    bound = certgsvd.lipschitz(network, domain=around(torch.zeros(8).double(), [5, 6, 7], 1), **FAST)
    assert bound.upper < 1.0002


def test_only_decimals_between_floats_are_marked(tmp_path):
    box = decimals(
        tmp_path, (0.1, 0.1), (0.5, 0.5), (0.1, "0.10000000000000000001"), ("(/ 1 10)", 0.1), (0, 1)
    )
    assert box.pinned.tolist() == [True, False, False, True, False]
    assert box.fitted((5,)).free.tolist() == [False, False, True, False, True]
    assert decimals(tmp_path, (0.5, 0.5), (0, 1)).pinned is None
    with pytest.raises(InputError, match="single point"):
        require_two_points(decimals(tmp_path, (0.1, 0.1)).fitted((1,)))


@pytest.mark.parametrize("ends", [(), (1.0, 1 + 2 * ULP)])
def test_an_input_with_room_cannot_be_marked(ends):
    with pytest.raises(InputError, match="neighbouring floats"):
        Domain(*ends, pinned=[True]).fitted((1,))


@pytest.mark.parametrize("digits", [0, 5])
def test_the_bracket_holds_for_the_decimal_and_not_only_for_a_float(digits, tmp_path):
    """The slope in x₀ is x₁ − 1: one ulp at the upper float, and a twentieth of that at the decimal."""

    def body(b, x):
        return b.multiply(b.dense(x, doubles([1, 0]), None), b.dense(x, doubles([0, 1]), doubles(-1)))

    decimal, network = "1.00000000000000001", build((2,), body)
    domain, pair = decimals(tmp_path, (0, 1), (decimal, decimal)), doubles([0, 1 + ULP], [1, 1 + ULP])
    assert proved_slope(network.graph, Domain(domain.low, domain.high), *pair, 5) > ULP / 2
    assert proved_slope(network.graph, domain, *pair, digits) <= Fraction(decimal) - 1
    bound = certgsvd.lipschitz(network, domain=domain, **FAST)
    assert bound.lower <= Fraction(decimal) - 1 <= bound.upper < 1e-9


def test_a_point_is_in_a_ball_only_if_it_is_for_the_decimal_too():
    ends, point = (doubles(1), doubles(1 + ULP)), doubles([1])
    assert Domain(*ends, doubles(1), ULP / 2).fitted((1,)).contains(point)
    assert not Domain(*ends, doubles(1), ULP / 2, [True]).fitted((1,)).contains(point)


def test_the_certificate_rests_on_its_pins(sliced, tmp_path):
    stored = certgsvd.lipschitz(sliced, domain=decimals(tmp_path, (-5, 5), (0.1, 0.1)), **FAST).certificate()
    assert stored.document.pins and stored.domain.pinned.tolist() == [False, True]
    with pytest.raises(InvalidCertificate, match="but only"):
        certgsvd.verify(stored.sealed(pins=False), sliced)
    unmarked = {key: value for key, value in stored.tensors.items() if key != "domain/pinned"}
    with pytest.raises(InvalidCertificate, match="no step uses"):
        certgsvd.verify(Certificate(stored.document, unmarked).sealed(), sliced)
    plain = certgsvd.lipschitz(sliced, domain=Domain(0, 1), **FAST).certificate()
    assert not {"pins", "centred"} & plain.document.model_fields_set
    assert float(plain.document.claim.upper) >= math.hypot(1, 100)


def test_radii_take_no_pins():
    network, x = mlp([torch.eye(2)]), doubles([1, 0])
    stored = certgsvd.radius(network, x, domain=around(x[0], [0], 2), **FAST).certificate()
    with pytest.raises(InvalidCertificate, match="no step uses"):
        certgsvd.verify(stored.sealed(pins=True), network)
