"""Networks that other people trained, against the figures that other tools got for them."""

import json

import pytest

import certgsvd
from certgsvd.frontends.data import read_data

DENSE = ["acasxu_1_1", "mnist_256x2", "mnist_256x4", "mnist_sigmoid_6x200"]
CONVOLUTIONAL = ["mnist_maxpool", "mnist_avgpool", "cifar_base", "cifar_resnet_2b"]


@pytest.fixture
def model(corpus, name):
    return certgsvd.load(corpus / f"{name}.onnx"), json.loads((corpus / "reference.json").read_text())[name]


@pytest.mark.parametrize("name", DENSE + CONVOLUTIONAL)
def test_the_bracket_at_the_least_effort(model, name):
    network, reference = model
    bound = certgsvd.lipschitz(network, effort="fast")
    # The reference has six digits.
    assert (
        1 - 1e-5 <= float(bound.block_bound) / reference["product"] <= (1 + 1e-5 if name in DENSE else 1.01)
    )
    assert reference["witness"] <= bound.upper <= 0.7 * reference["product"]
    assert bound.upper <= 1.001 * reference.get("ellipsoid_trial", bound.upper)
    assert reference["witness"] / 4 <= bound.lower <= bound.upper
    certgsvd.verify(bound.certificate(), network)


@pytest.mark.parametrize("name", ["acasxu_1_1"])
def test_a_property_box_narrows_the_bound(model, corpus):
    network, reference = model
    box = certgsvd.read_vnnlib(corpus / "acasxu_prop_1.vnnlib", network.input_shape)
    assert certgsvd.lipschitz(network, domain=box, effort="fast").upper <= 0.6 * reference["lipsdp_neuron"]


@pytest.mark.parametrize("name", ["mnist_256x2", "mnist_256x4", "mnist_maxpool", "cifar_base"])
def test_radii_reach_those_of_auto_lirpas_crown(model, corpus):
    network, reference = model
    data = read_data(corpus / reference["data"], network.input_shape, limit=20)
    radii = certgsvd.radius(network, data.x, data.y, norm="inf", effort="fast")
    assert radii.mean_radius >= 0.99 * reference["crown_mean_radius"]["inf"]
    assert (radii.radius <= radii.attack_radius).all() and radii.attack_radius.isfinite().all()


@pytest.mark.parametrize("name", ["mnist_256x2"])
def test_optimised_slopes_reach_auto_lirpas(model, corpus):
    network, reference = model
    data = read_data(corpus / reference["data"], network.input_shape, limit=5)
    radii = certgsvd.radius(network, data.x, data.y, norm="inf")
    assert radii.mean_radius >= 0.99 * reference["crown_optimized_mean_radius"]["inf"]
