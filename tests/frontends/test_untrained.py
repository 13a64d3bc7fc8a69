"""A factory's weights must not be left to chance, unless the user says so."""

import sys

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd import load, load_bare
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.frontends.sources import NO_WEIGHTS, PARTLY_UNTRAINED

FACTORIES = """
import functools, random
import numpy as np, torch
from torch import nn
from neighbour_of_the_factories import shared

def random_weights():
    return nn.Linear(2, 2)

def set_weights():
    layer = nn.Linear(2, 2)
    layer.load_state_dict(torch.load("weights.pt"))
    return layer

def scaled(factor):
    layer = set_weights()
    layer.register_forward_hook(lambda _, inputs, y: y * factor)
    return layer

def unused_layer():
    layer = set_weights()
    layer.head = nn.Linear(2, 2)
    return layer

def hidden_by_a_relu():
    layer = set_weights()
    layer.bias.data = -100 - torch.rand(2)
    return nn.Sequential(layer, nn.ReLU())

tensor = lambda: scaled(torch.rand(2))
python_number = lambda: scaled(random.random())
numpy_number = lambda: scaled(np.random.rand())
unseeded = lambda: scaled(np.random.default_rng().random())
cached = functools.cache(random_weights)
instance = random_weights()
trained_instance = set_weights()
"""
RANDOM = "random_weights hidden_by_a_relu tensor python_number numpy_number unseeded cached instance shared"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "some_factories.py").write_text(FACTORIES)
    (tmp_path / "neighbour_of_the_factories.py").write_text("import torch\nshared = torch.nn.Linear(2, 2)")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for name in ("some_factories", "neighbour_of_the_factories", "constants_of_the_factories"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("factory", RANDOM.split())
@pytest.mark.parametrize(("loader", "place"), [(load, "some_factories.py"), (load_bare, "some_factories")])
def test_random_weights_are_refused_unless_they_are_meant(loader, place, factory):
    with pytest.raises(InputError, match=r"random seed.*--weights.*--untrained"):
        loader(f"{place}:{factory}", input_shape=(2,))
    model = loader(f"{place}:{factory}", input_shape=(2,), untrained=True)
    assert getattr(model, "graph", model).assumptions == (NO_WEIGHTS,)


@pytest.mark.parametrize("factory", ["set_weights", "unused_layer", "trained_instance"])
@pytest.mark.parametrize("untrained", [False, True])
def test_a_factory_that_sets_its_weights_is_not_called_untrained(factory, untrained):
    assert load(f"some_factories.py:{factory}", input_shape=(2,), untrained=untrained).graph.assumptions == ()


def test_a_random_constant_that_the_checkpoint_leaves_out():
    options = {"weights": "weights.pt", "input_shape": (2,)}
    assert load("some_factories:instance", **options).graph.assumptions == ()
    with pytest.raises(InputError, match="weights file does not set"):
        load("some_factories:tensor", **options)
    assert load("some_factories:tensor", **options, untrained=True).graph.assumptions == (PARTLY_UNTRAINED,)


def test_a_random_constant_in_a_neighbouring_file(folder):
    (folder / "constants_of_the_factories.py").write_text("import torch\nFACTOR = torch.rand(2)")
    factory = "from constants_of_the_factories import FACTOR\nbuild = lambda: scaled(FACTOR.clone())"
    (folder / "more.py").write_text(FACTORIES + factory)
    with pytest.raises(InputError, match="--untrained"):
        load("more.py:build", input_shape=(2,))


def test_a_file_that_runs_only_once(folder):
    guard = "import neighbour_of_the_factories as n\nassert not hasattr(n, 'taken')\nn.taken = 1"
    (folder / "once.py").write_text(guard + FACTORIES)
    assert load("once.py:set_weights", input_shape=(2,)).graph.assumptions == ()


def test_a_seed_at_the_top_of_a_training_script_does_not_make_weights_trained(tmp_path):
    script = "import torch\ntorch.manual_seed(42)\nbuild = lambda: torch.nn.Linear(2, 2)\n"
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(InputError, match="--untrained"):
        certgsvd.load(f"{tmp_path}/script.py:build", input_shape=(2,))


FIRST_RUNS = """
import torch
from torch import nn
KEPT = []

class Once(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        if not KEPT:
            KEPT.append(self.make(x))
        return x * KEPT[0]

drawn = lambda: Once(lambda x: torch.randn(2))
calibrated = lambda: Once(lambda x: float(x.sum()))
lazy = lambda: nn.LazyLinear(2)
"""


@pytest.mark.parametrize(
    ("factory", "error", "reason"),
    [
        ("drawn", UnsupportedModel, "it is random"),
        ("calibrated", UnsupportedModel, "depends on the values"),
        ("lazy", InputError, "give every layer its weights"),
    ],
)
def test_the_check_does_not_settle_what_a_model_leaves_to_its_first_run(folder, factory, error, reason):
    (folder / "first_runs.py").write_text(FIRST_RUNS)
    with pytest.raises(error, match=reason):
        load(f"first_runs.py:{factory}", input_shape=(2,))
