"""The row norms of a first layer, where a long sum rounds or a square underflows."""

import pytest
import torch

from certgsvd.core.crown.intervals import first_layer_norms
from tests.nets import build, mlp
from tests.rigor.exact import floats
from tests.rigor.worst_case import Erring


def last_norm(network):
    return first_layer_norms(network.graph)[network.graph.output.index]


def scaled(b, x, *scales):
    for scale in scales:
        x = b.affine(x, scale=scale)
    return x


def test_a_long_row():
    network = mlp([torch.ones(1, 4096)])
    with Erring(-1):
        assert last_norm(network) >= 64


@pytest.mark.parametrize(("scales", "weight"), [([1e140], 1e-170), ([1e-85, 1e-85], 1e140)])
def test_a_square_that_underflows_beside_a_large_one(scales, weight):
    assert last_norm(build((1,), lambda b, x: b.dense(scaled(b, x, *scales), floats([[weight]])))) >= 0.99e-30


def test_scalings_whose_product_underflows():
    assert last_norm(build((1,), lambda b, x: scaled(b, x, 1e-140, 1e-140, 1e-140))) > 0
