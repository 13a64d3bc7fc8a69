"""A user's rule: what it gives, how it is recorded, and which false ones are refused."""

import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import certgsvd
from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.errors import InputError, InvalidCertificate, UnsupportedModel
from certgsvd.core.graph import ops
from certgsvd.core.graph.enclose import enclose
from certgsvd.core.rigor.ball import Ball


class Wave(nn.Module):
    """No exporter can trace it, and autograd cannot follow it."""

    def __init__(self, frequency=2.0):
        super().__init__()
        self.frequency = frequency

    def forward(self, x):
        return torch.from_numpy(np.sin(self.frequency * x.numpy()))


certgsvd.register_rule(Wave, lipschitz=lambda layer: abs(layer.frequency))


def layer_of(function, lipschitz=1, **rule):
    kind = type("Own", (nn.Module,), {"forward": lambda self, x: function(x)})
    certgsvd.register_rule(kind, lipschitz=lipschitz, **rule)
    return kind()


def traced(*layers, shape=(4,)):
    return certgsvd.trace(nn.Sequential(*layers).eval(), torch.zeros(1, *shape))


def classifier(layer):
    torch.manual_seed(0)
    return traced(nn.Linear(4, 6), layer, nn.Linear(6, 3))


@pytest.fixture(scope="module")
def network():
    return classifier(Wave())


def test_the_bound_is_the_rule_and_the_witness_nears_it():
    bound = certgsvd.lipschitz(certgsvd.trace(Wave(3.0), torch.zeros(1, 4)), effort="fast")
    assert 2.99 < bound.lower <= 3 <= bound.upper < 3.001
    (sentence,) = bound.assumptions
    assert sentence.startswith("Wave: ") and "at most 3," in sentence and "float32" in sentence


def test_every_certificate_lists_the_rule_and_verifies(network):
    x = torch.randn(2, 4)
    radii = certgsvd.radius(network, x, norm=2)
    assert (radii.radius > 0).all() and (radii.radius <= radii.attack_radius).all()
    for result in (radii, certgsvd.gsvd(network, effort="fast"), certgsvd.lipschitz(network, effort="fast")):
        (sentence,) = certgsvd.verify(result.certificate(), network).document.model.assumptions
        assert sentence.startswith("1: by a registered rule")
    with pytest.raises(InvalidCertificate, match="another model"):
        certgsvd.verify(result.certificate(), classifier(Wave(-2.0)))


def test_a_factory_registers_the_rule_and_verify_needs_the_same(tmp_path):
    def loaded(rule):
        source = (
            "import certgsvd\nfrom torch import nn\n"
            "class Own(nn.Module):\n    def forward(self, x):\n        return x.tanh()\n"
        )
        (tmp_path / f"model{len(rule)}.py").write_text(source + rule)
        return certgsvd.load(f"{tmp_path}/model{len(rule)}.py:Own", input_shape=(3,))

    rule = "certgsvd.register_rule(Own, lipschitz=1.5)"
    certificate = certgsvd.lipschitz(loaded(rule), effort="fast").certificate()
    assert float(certgsvd.verify(certificate, loaded(rule)).document.claim.upper) == pytest.approx(1.5, 1e-3)
    for other in ("", "certgsvd.register_rule(Own, lipschitz=1.25)"):
        with pytest.raises(InvalidCertificate):
            certgsvd.verify(certificate, loaded(other))


def test_the_graph_survives_pickling(network):
    graph = pickle.loads(pickle.dumps(network.graph))
    assert graph_digest(graph) == graph_digest(network.graph)
    assert graph.nodes[3].op.module.frequency == 2


def test_a_box_holds_every_value_even_where_the_shape_changes():
    network = traced(layer_of(lambda x: x.flatten(1).sum(1), math.sqrt(6)), shape=(2, 3))
    mid, rad = torch.randn(1, 2, 3).double(), torch.full((1, 2, 3), 0.5).double()
    ball = enclose(network.graph, Ball(mid, rad))
    assert ball.low <= mid.sum() - 3 and mid.sum() + 3 <= ball.high and ball.rad < 3.0001
    assert not enclose(network.graph, Ball(mid * math.inf, rad)).is_finite()
    assert math.sqrt(6) <= certgsvd.lipschitz(network, effort="fast").upper < 2.451


def test_a_layer_may_branch_on_its_one_sample_and_hooks_stay_outside():
    layer = layer_of(lambda x: x if float(x.norm(dim=1)) < 1 else x / x.norm())
    layer.register_forward_hook(lambda module, inputs, y: 2 * y)
    network = traced(layer)
    assert network(torch.tensor([[0.0, 0, 3, 4], [0, 0, 0, 0.5]]))[:, 3].tolist() == [1.6, 1]


def test_a_subclass_inherits_no_rule():
    subclass = type("Child", (type(layer_of(torch.tanh)),), {})
    assert not any(isinstance(node.op, ops.Custom) for node in traced(subclass()).graph.nodes)


ONE_STEEP_AXIS = torch.diag(torch.tensor([1.01] + [0.5] * 63))


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: 1.001 * x.sin(), "rule is false"),
        (lambda x: x @ ONE_STEEP_AXIS.to(x), "rule is false"),
        (lambda x: x.square() / 100, "rule is false"),
        (lambda x: x / 2 + (x > 0.3) / 50, "rule is false"),
        (lambda x: x.float().tanh().to(x.dtype), "rule is false"),
        (lambda x: x.float(), "keep the input's dtype"),
        (lambda x: (x + 4096) - 4096, "float32_error"),
        (lambda x: x.sqrt(), "NaN"),
        (lambda x: x + torch.rand_like(x) / 1e6, "random"),
        (lambda x: x - x.mean(0), "mixes the samples"),
        (lambda x: (x, x), "return one"),
    ],
)
def test_a_false_rule_is_refused_by_name(function, problem):
    with pytest.raises(UnsupportedModel, match=f"layer '0'.*{problem}"):
        traced(layer_of(function), shape=(64,))


def test_a_coarser_accuracy_can_be_stated():
    network = traced(layer_of(lambda x: (x + 4096) - 4096, float32_error=1e-3))
    assert "0.001·" in network.graph.assumptions[0]


def test_a_witness_that_beats_the_rule_blames_it():
    network = traced(layer_of(lambda x: x + (x - 1e6).relu()), shape=(1,))
    with pytest.raises(UnsupportedModel, match="one is false"):
        certgsvd.lipschitz(network, domain=certgsvd.Domain(2e6, 3e6), effort="fast")


@pytest.mark.parametrize("constant", [0, -1, math.nan, math.inf, "1", None])
def test_a_constant_must_be_a_positive_number(constant):
    with pytest.raises(InputError, match=r"lipschitz(=| must be a number)"):
        layer_of(torch.tanh, constant)
    with pytest.raises(UnsupportedModel, match="lipschitz="):
        traced(layer_of(torch.tanh, lambda layer: constant))
