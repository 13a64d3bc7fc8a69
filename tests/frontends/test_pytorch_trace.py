"""What `trace` promises about the caller's module, and what it refuses."""

import contextlib
import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.frontends.pytorch import lowering
from certgsvd.frontends.pytorch.modules import trace
from certgsvd.frontends.pytorch.rule import Rule, aten


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class HalvedInTraining(nn.Module):
    def forward(self, x):
        return x / 2 if self.training else x


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(4))

    def forward(self, x):
        self.offset += 1e-12
        return x + self.offset


def with_weight(value):
    layer = nn.Linear(4, 4)
    layer.weight.data[1, 2] = value
    return layer


def branches_and_hides_it(x):
    with contextlib.suppress(Exception):
        if x.max() > 1e6:
            return 100 * x
    return x


REFUSED = {
    "sign": (Apply(torch.sign), "1.sign", "jumps"),
    "round": (Apply(torch.round), "1.round", "jumps"),
    "threshold": (nn.Threshold(0.5, 0), "1", "jumps"),
    "hardshrink": (nn.Hardshrink(), "1", "jumps"),
    "low softplus threshold": (nn.Softplus(threshold=5), "1", "threshold of 20"),
    "high softplus threshold": (nn.Softplus(threshold=100), "1", "overflows"),
    "floor division": (Apply(lambda x: x.div(2, rounding_mode="floor")), "1.div", "rounding_mode"),
    "cast to half": (Apply(lambda x: x.half().float()), "1.to_copy", "float16"),
    "cast to int": (Apply(lambda x: x.long().float()), "1.to_copy", "int64"),
    "unknown op": (Apply(torch.tan), "1.tan", "not supported"),
    "indices": (Apply(lambda x: x.max(1).indices), "1.max", "indices"),
    "nan weight": (with_weight(torch.nan), "1", "NaN"),
    "infinite weight": (with_weight(torch.inf), "1", "infinite"),
    "wrong shape": (nn.Linear(5, 2), "1", "input shape"),
    "branch": (Apply(lambda x: x if x.sum() > 0 else -x), "1", "control flow"),
    "hidden branch": (Apply(branches_and_hides_it), "1.item", "control flow"),
    "cond": (
        Apply(lambda x: torch.cond(x.sum() > 0, torch.relu, torch.tanh, (x,))),
        "1.cond",
        "control flow",
    ),
    "complex": (Apply(lambda x: x * 1j), "1.mul", "complex"),
    "item": (Apply(lambda x: x * x.sum().item()), "1.item", "control flow"),
    "uninitialised": (Apply(lambda x: x + torch.empty(4)), "1.empty", "uninitialised"),
    "numpy": (Apply(lambda x: torch.from_numpy(x.numpy() * 2)), "1", "cannot trace"),
    "batch statistics": (nn.BatchNorm1d(4, track_running_stats=False), "1", "statistics of the batch"),
    "functional dropout": (Apply(F.dropout), "1.native_dropout", "random"),
    "noise": (Apply(lambda x: x + 1e-12 * torch.randn(4)), "1.randn", "random"),
    "python noise": (Apply(lambda x: x if random.random() < 2 else -x), "Sequential", "random"),
    "state": (Drifting(), "1", "each run changes"),
    "batch mean": (Apply(lambda x: x - 1e-6 * x.mean(0)), "1.mean", "mixes the samples"),
    "batch softmax": (nn.Softmax(0), "1", "mixes the samples"),
    "batch sum": (Apply(torch.sum), "1.sum", "mixes the samples"),
    "two outputs": (Apply(lambda x: (x, x.relu())), "output", "2 tensors"),
    "constant output": (Apply(torch.ones_like), "output", "does not depend"),
}


@pytest.mark.parametrize(("layer", "name", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_layer_and_is_quiet(layer, name, cause, capfd):
    with pytest.raises(UnsupportedModel, match=cause) as refusal:
        trace(nn.Sequential(nn.Linear(4, 4), layer).eval(), torch.zeros(2, 4))
    assert refusal.value.layer == name
    assert "\n" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("function", [lambda x: x.flip(0), lambda x: x / len(x), lambda x: x[0]])
def test_other_uses_of_the_batch_axis_are_refused(function):
    with pytest.raises(InputError, match="batch"):
        trace(Apply(function), torch.zeros(1, 4))


@pytest.mark.parametrize("layer", [nn.Dropout(1e-9), nn.BatchNorm1d(4), HalvedInTraining()])
def test_training_mode_is_refused_where_it_matters(layer):
    module = nn.Sequential(nn.Linear(4, 4), layer, nn.ReLU()).train()
    with pytest.raises(UnsupportedModel, match=r"layer '1'.*\.eval\(\)"):
        trace(module, torch.zeros(2, 4))
    assert layer.training


def test_an_argument_that_is_not_modelled_is_refused(monkeypatch):
    monkeypatch.setitem(lowering.RULES, aten.leaky_relu.default, Rule(lambda call, input: input))
    with pytest.raises(UnsupportedModel, match="negative_slope"):
        trace(nn.LeakyReLU(), torch.zeros(1, 4))


@pytest.mark.parametrize("example", [torch.zeros(4), torch.zeros(1, 4).long(), (torch.zeros(1, 4),) * 2])
def test_the_example_must_be_one_batch_of_floats(example):
    with pytest.raises(InputError, match="be a tensor" if isinstance(example, tuple) else "batch axis"):
        trace(nn.ReLU(), example)


def test_the_caller_keeps_its_module_input_and_generators():
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Dropout(0.0)).half()
    before, x = copy.deepcopy(module), torch.randn(3, 4)
    kept, torch_state, python_state = x.clone(), torch.get_rng_state(), random.getstate()
    with torch.inference_mode():
        network = trace(module, x)
    network.original(x)
    assert torch.equal(x, kept)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert module.training and module[1].weight.requires_grad and module[1].weight.dtype == torch.float16
    assert torch.equal(network.graph.output.op.weight, before[1].weight.double())

    nn.init.zeros_(module[1].weight)
    assert torch.equal(network.original(x), before(kept.half()).float())


def test_layers_are_named_by_module_path():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x):
            return x + F.relu(self.fc(x))

    module = nn.Sequential()
    module.layer1 = nn.Sequential(Block())
    nodes = trace(nn.DataParallel(module), torch.zeros(1, 4)).graph.nodes
    assert [node.name for node in nodes[-3:]] == ["layer1.0.fc", "layer1.0.relu", "layer1.0.add"]


def test_normalisation_is_inside_both_functions():
    module, x = nn.Conv1d(2, 1, 1), torch.rand(3, 2, 4)
    network = trace(module, x, mean=[0.5, 0.25], std=[0.1])
    expected = module((x - torch.tensor([[0.5], [0.25]])) / 0.1).flatten(1)
    assert torch.allclose(network(x).float(), expected, atol=1e-5)
    assert torch.allclose(network.original(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    "function", [lambda x: x.view(1, 4).relu(), lambda x: {"logits": x.relu().squeeze()}]
)
def test_a_fixed_batch_of_one_and_a_wrapped_output(function):
    network, x = trace(Apply(function), torch.zeros(1, 2, 2)), torch.randn(3, 2, 2)
    assert torch.equal(network(x).float(), x.relu().flatten(1))
    assert torch.equal(network.original(x), x.relu().flatten(1))


def test_a_graph_deeper_than_the_recursion_limit():
    network = trace(
        Apply(lambda x: functools.reduce(lambda y, _: -y, range(1001), x)).eval(), torch.zeros(1, 1)
    )
    assert network(torch.ones(1, 1)).item() == -1
