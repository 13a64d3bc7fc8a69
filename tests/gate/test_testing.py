import math

import pytest

import certgsvd
from certgsvd import testing
from certgsvd.storage.certificates import read_certificate
from tests.gate.linear import LABELS, SAMPLES, requiring
from tests.test_format_2 import FIXTURES, model


@pytest.fixture
def network(folder):
    return certgsvd.load(folder / "net.onnx")


def test_assertions_pass_and_give_the_bracket(network, folder):
    found = testing.assert_lipschitz(network, 2.1)
    assert found.lower <= 2 <= found.upper <= 2.1
    found.evidence.save(folder / "bound.cert")
    testing.assert_no_regression(network, folder / "bound.cert", tolerance=0.01)
    testing.assert_certified(network, SAMPLES, eps=0.49, norm=math.inf, ignore_labels=True)
    found = testing.assert_mean_radius(network, SAMPLES, LABELS, at_least=0.74, norm="inf")
    assert found.lower <= 0.75 <= found.upper


def test_a_share_is_the_fraction_that_was_meant(network):
    rows = [0, 0, 0, 0, 0, 3]
    assert testing.assert_certified(network, SAMPLES[rows], LABELS[rows], eps=0.1, share=5 / 6).lower == 5 / 6


def test_a_failure_names_the_requirement_and_the_verdict(network):
    with pytest.raises(AssertionError, match=r"max_lipschitz = 1\.9: refuted"):
        testing.assert_lipschitz(network, 1.9)
    with pytest.raises(AssertionError, match="not proved"):
        testing.assert_lipschitz(network, 2, effort="fast")
    with pytest.raises(AssertionError, match="3 of 4 samples are certified"):
        testing.assert_certified(network, SAMPLES, LABELS, eps=0.1)


def test_bad_input_is_no_pass(network):
    with pytest.raises(certgsvd.InputError, match="no samples"):
        testing.assert_certified(network, SAMPLES[:0], eps=0.1)
    with pytest.raises(certgsvd.InputError, match="finite"):
        testing.assert_lipschitz(network, math.nan)
    with pytest.raises(certgsvd.InputError, match="did you mean 'norm'"):
        testing.assert_certified(network, SAMPLES, eps=0.1, nrom="inf")


def test_whole_pixels_must_be_meant(network):
    with pytest.raises(certgsvd.InputError, match="raw_pixels"):
        testing.assert_certified(network, [[255.0, 0.0]], [0], eps=1)
    testing.assert_certified(network, [[255.0, 0.0]], [0], eps=1, raw_pixels=True)


def test_a_whole_file(folder):
    (folder / "certgsvd.toml").write_text(requiring("max_lipschitz = 3"))
    assert len(testing.assert_config(folder)) == 1
    (folder / "certgsvd.toml").write_text(requiring("max_lipschitz = 3", "min_radius = nan"))
    with pytest.raises(AssertionError, match="1 proved, 1 error"):
        testing.assert_config(folder)


def test_a_baseline_in_format_1_serves():
    network, old = model("smooth"), FIXTURES / "format-1" / "tight"
    testing.assert_no_regression(network, old / "smooth.global.cert", tolerance=0.01)
    x = read_certificate(old / "smooth.l2.cert").tensors["samples"]
    testing.assert_no_regression(network, old / "smooth.l2.cert", x, tolerance=0.05, ignore_labels=True)
