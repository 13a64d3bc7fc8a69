"""The certified function is that of the very module that the user gave, which stays as it was."""

import functools
import threading

import numpy as np
import pytest
import torch
from torch import nn

from certgsvd import trace
from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.frontends.pytorch.copies import preserved
from tests.campaign import wrapping

X = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))


def model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Softplus(), nn.Linear(4, 2)).eval()


def compiled(module):
    return torch.compile(module, backend="eager")


def assert_computes(network, expected):
    torch.testing.assert_close(network(X).float(), expected)
    torch.testing.assert_close(network.original(X), expected)


@pytest.mark.parametrize("way", wrapping.WAYS)
@pytest.mark.parametrize("seed", [0, 3])
def test_what_a_wrapper_adds_is_certified(way, seed):
    inner = model()
    network = trace(wrapping.wrapped(inner, way, np.random.default_rng(seed)), X)
    assert graph_digest(network.graph) == graph_digest(trace(inner, X).graph)
    assert_computes(network, inner(X))


@pytest.mark.parametrize("wrap", [compiled, nn.DataParallel])
def test_a_forward_that_is_replaced_by_a_closure(wrap):
    inner = model()
    module = wrap(inner)
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda x: 10 * forward(x))
    assert_computes(trace(module, X), 10 * inner(X))


@pytest.mark.parametrize("wrap", [compiled, nn.DataParallel])
def test_a_hook_on_a_wrapper_inside_the_model(wrap):
    inner = model()
    module = nn.Sequential(nn.ReLU(), wrap(inner))
    module[1].register_forward_hook(lambda _, inputs, y: 10 * y)
    assert_computes(trace(module, X), 10 * inner(X.relu()))


def test_a_wrapper_of_a_function():
    assert_computes(trace(nn.DataParallel(compiled(compiled(nn.Tanh()))), X), X.tanh())


def test_a_module_that_is_compiled_in_place():
    module = model()
    expected = module(X)
    module.compile(backend="eager")
    network = trace(module, X)
    nn.init.zeros_(module[0].weight)
    assert_computes(network, expected)


def test_distributed_data_parallel(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        inner = model()
        module = nn.parallel.DistributedDataParallel(inner)
        assert_computes(trace(module, X), inner(X))
        module.register_forward_pre_hook(lambda _, inputs: 10 * inputs[0])
        assert_computes(trace(module, X), inner(10 * X))
        assert module.require_forward_param_sync
    finally:
        torch.distributed.destroy_process_group()


def test_inputs_and_layers_keep_their_names_behind_a_hooked_wrapper():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 3)

        def forward(self, ids, shift):
            return self.table(ids) + shift

    module = compiled(nn.DataParallel(Lookup()))
    module.register_forward_hook(lambda _, inputs, y: 10 * y)
    network = trace(module, X, input="table", fixed={"ids": torch.tensor([1]), "shift": torch.ones(1, 3)})
    assert_computes(network, 10 * (X + 1))


class Scaled(nn.Module):
    factor = 1.0

    def forward(self, x):
        return self.factor * x


def test_what_copying_would_drop_is_kept():
    class Fresh(Scaled):
        def __deepcopy__(self, memo):
            return Fresh()

    module = Fresh()
    module.factor, module.lock = 10.0, threading.Lock()
    assert_computes(trace(module, X), 10 * X)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.bfloat16, 1.1)])
def test_a_module_that_differs_from_its_copy_is_refused(dtype, factor):
    module = Scaled()
    module.register_forward_hook(lambda own, inputs, y: factor * y if own is module else y)
    with pytest.raises(UnsupportedModel, match="another function than a copy"):
        trace(module, X.to(dtype))


@pytest.mark.parametrize("method", ["train", "eval"])
def test_an_overridden_switch_of_mode(method):
    def switch(self, *mode):
        self.factor = 1.0 if mode == (True,) else 10.0
        return getattr(nn.Module, method)(self, *mode)

    module = type("Tempered", (Scaled,), {method: switch})()
    with pytest.raises(UnsupportedModel, match=r"layer 'Tempered'.*\.eval\(\)"):
        trace(module, X)
    assert module.training and "factor" not in vars(module)
    assert_computes(trace(module.eval(), X), 10 * X)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_global_hooks_are_refused(kind):
    register = getattr(nn.modules.module, f"register_module_{kind}")
    with register(lambda *_: None), pytest.raises(InputError, match="global forward hook"):
        trace(model(), X)


def test_the_module_is_left_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.layer, self.sizes = nn.Linear(3, 2), []

        def forward(self, x):
            self.calls += 1
            self.sizes.append(len(x))
            self.ran = True
            return self.layer(x)

    module = Counting()
    trace(module, X)
    assert (float(module.calls), module.sizes, hasattr(module, "ran")) == (0, [], False)
    assert module.training and module.layer.training and module.layer.weight.requires_grad


def test_statistics_survive_a_hook_that_reaches_past_the_copy():
    norm, module = nn.BatchNorm1d(3), Scaled()
    module.register_forward_hook(lambda _, inputs, y: module.norm(y.repeat(2, 1) + 1)[: len(y)])
    module.norm = norm
    norm.eval = norm.train = lambda *_: norm
    with pytest.raises(UnsupportedModel):
        trace(module, X)
    assert not norm.running_mean.any() and not norm.num_batches_tracked


def test_weights_that_are_converted_or_overwritten_come_back():
    module = nn.Linear(3, 2)
    module.generator, module.table = torch.Generator().manual_seed(1), np.ones(2)
    weight, state = module.weight.clone(), module.generator.get_state()
    with preserved(module):
        module.weight.data += torch.rand(2, 3, generator=module.generator)
        module.half().table[0] = 5
    torch.testing.assert_close(module.weight, weight, rtol=0, atol=0)
    assert torch.equal(module.generator.get_state(), state) and module.table.tolist() == [1, 1]
