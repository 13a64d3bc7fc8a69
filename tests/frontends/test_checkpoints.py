import argparse
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from certgsvd.core.errors import InputError
from certgsvd.frontends.checkpoints import load_weights


def build():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_holds(module, state):
    assert module.state_dict().keys() == state.keys()
    for key, value in module.state_dict().items():
        assert torch.equal(value.double(), state[key].double())


LAYOUTS = {
    "bare": lambda state: state,
    "state_dict": lambda state: {"state_dict": state, "epoch": 3, "args": argparse.Namespace(rate=0.1)},
    "model": lambda state: {"model": state, "optimizer": {"state": {}}},
    "tutorial": lambda state: {"model_state_dict": state, "model": "mlp"},
    "parallel": lambda state: prefixed("module.", state),
    "compiled": lambda state: prefixed("_orig_mod.", state),
    "both": lambda state: {"model": prefixed("module._orig_mod.", state)},
    "partly compiled": lambda state: {key.replace("0.", "0._orig_mod."): v for key, v in state.items()},
    "lightning": lambda state: {"state_dict": prefixed("net.", state), "pytorch-lightning_version": "2"},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, tmp_path):
    state, module = build().state_dict(), build()
    torch.save(layout(state), tmp_path / "weights.ckpt")
    load_weights(module, tmp_path / "weights.ckpt")
    assert_holds(module, state)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("built", [torch.float16, torch.float32])
def test_only_a_16_bit_module_rounds_weights(stored, built, tmp_path):
    source, module = build().to(stored), build().to(built)
    nn.init.normal_(source[0].weight)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "weights.safetensors")
    load_weights(module, tmp_path / "weights.safetensors")
    assert_holds(module, (source.half() if built == torch.float16 else source).state_dict())


def test_a_layer_called_module_keeps_its_name(tmp_path):
    source, module = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    load_weights(module, tmp_path / "weights.pt")
    assert_holds(module, source.state_dict())


def test_tied_weights(tmp_path):
    def pair(tied):
        module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        if tied:
            module[1].weight = module[0].weight
        return module

    source, module = pair(True), pair(True)
    safetensors.torch.save_model(source, tmp_path / "tied.safetensors")
    load_weights(module, tmp_path / "tied.safetensors")
    assert_holds(module, source.state_dict())

    torch.save(pair(False).state_dict(), tmp_path / "untied.pt")
    with pytest.raises(InputError, match="ties it"):
        load_weights(module, tmp_path / "untied.pt")


MISFITS = {
    "missing": (lambda s: {k: v for k, v in s.items() if k != "2.bias"}, "'2.bias' missing"),
    "surplus": (lambda s: prefixed("module.", {**s, "head.bias": s["2.bias"]}), "'head.bias' surplus"),
    "two copies": (lambda s: {**s, **prefixed("module.", s)}, "surplus"),
    "two networks": (lambda s: {**prefixed("net.", s), **prefixed("ema.", s)}, "surplus"),
    "shape": (lambda s: {**s, "2.bias": torch.zeros(5)}, r"'2.bias' has shape \(5,\)"),
    "two wrappers": (lambda s: {"model": s, "state_dict": s}, "has both"),
    "averaged copy": (lambda s: {"state_dict": s, "state_dict_ema": s}, "has both .* 'state_dict_ema'"),
    "unknown wrapper": (lambda s: {"generator": s}, "'generator'"),
    "tensor": (lambda s: s["2.bias"], "holds a Tensor"),
    "empty": (lambda s: {}, "missing"),
}


@pytest.mark.parametrize(("change", "message"), MISFITS.values(), ids=MISFITS)
def test_a_checkpoint_that_does_not_fit(change, message, tmp_path):
    torch.save(change(build().state_dict()), tmp_path / "weights.pth")
    with pytest.raises(InputError, match=message):
        load_weights(build(), tmp_path / "weights.pth")


@pytest.mark.parametrize(
    ("name", "save"), [("weights.pt", torch.save), ("weights.safetensors", safetensors.torch.save_file)]
)
def test_damaged_files(name, save, tmp_path):
    path = tmp_path / name
    with pytest.raises(InputError, match="not a file"):
        load_weights(build(), path)
    save(build().state_dict(), path)
    for content in (path.read_bytes()[:-40], b"version 1 of a pointer to a large file"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="truncated"):
            load_weights(build(), path)


def test_a_pickle_runs_code_only_when_trusted(tmp_path):
    marker, source, module = tmp_path / "ran", build(), build()

    class LeavesAMark:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"model": source, "extra": LeavesAMark()}, tmp_path / "weights.pt")
    with pytest.raises(InputError, match="--trust-pickle"):
        load_weights(module, tmp_path / "weights.pt")
    assert not marker.exists()
    load_weights(module, tmp_path / "weights.pt", trust_pickle=True)
    assert marker.exists()
    assert_holds(module, source.state_dict())
