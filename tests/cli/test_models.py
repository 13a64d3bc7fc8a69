"""The command line and the gate certify the model that the user means, on samples in its units."""

import importlib.util

import numpy as np
import pytest
import torch

import certgsvd
from tests.conftest import require

FACTORIES = """
import torch
from torch import nn

def identity():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    return layer

def hooked():
    module = torch.compile(nn.DataParallel(identity()))
    module.register_forward_pre_hook(lambda _, inputs: 10 * inputs[0])
    return module

def half():
    return identity().half()

def flat():
    layer = nn.Linear(4, 2, bias=False)
    nn.init.eye_(layer.weight)
    return nn.Sequential(nn.Flatten(), layer)
"""


@pytest.fixture(autouse=True)
def factories(here):
    (here / "nets.py").write_text(FACTORIES)


def gate(here, model, *lines):
    (here / "certgsvd.toml").write_text("\n".join(["[models.net]", f'model = "{model}"', *lines]))


def test_a_hook_on_a_wrapper_counts(answer, run, here):
    answer("lipschitz", "nets.py:hooked", "--input-shape", 2, "--effort", "fast", "-o", "hooked.cert")
    assert run("verify", "hooked.cert", "nets.py:hooked").exit_code == 0
    assert run("verify", "hooked.cert", "nets.py:identity").exit_code == 1
    assert certgsvd.load_bare("nets.py:hooked", input_shape=(2,))(torch.ones(1, 2)).tolist() == [[10, 10]]
    for limit, status in ((9.9, 1), (10.1, 0)):
        gate(here, "nets.py:hooked", "input_shape = [2]", f"require = [{{ max_lipschitz = {limit} }}]")
        assert run("check").exit_code == status


def test_a_half_factory_is_certified_in_half(answer):
    assert answer("radius", "nets.py:half", "data.npz", "--input-shape", 2)["arithmetic"] == "float16"


@pytest.mark.parametrize(
    "command", ["lipschitz {}", "radius {} data.npz", "attack {} data.npz", "estimate {} data.npz"]
)
def test_forgotten_weights_are_refused(command, refused):
    assert "--untrained" in refused(command.format("model.py:build --input-shape 2"))


def test_a_certificate_of_untrained_weights_says_so_and_verifies_without_the_option(answer, run):
    answer("lipschitz", "model.py:build", "--input-shape", 2, "--untrained", "-o", "random.cert")
    assert "untrained model" in answer("verify", "random.cert", "model.py:build")["reason"]
    assert "--untrained" in run("verify", "bound.cert", "model.py:build").stderr


def test_the_gate_refuses_forgotten_weights(run, here):
    lines = "input_shape = [2]", "require = [{ max_lipschitz = 10 }]"
    gate(here, "model.py:build", *lines)
    result = run("check")
    assert result.exit_code == 2 and "untrained" in result.output
    gate(here, "model.py:build", "untrained = true", *lines)
    assert run("check").exit_code == 0


def test_whole_floats_need_a_scale_and_pass_with_one(refused, run, here):
    np.savez("pixels.npz", x=np.float32([[[[200, 3], [0, 7]]]]), y=[0])
    np.save("pixel.npy", np.int64([[[200, 3], [0, 7]]]))
    model = "nets.py:flat --input-shape 1,2,2"
    for command in (
        "radius {} pixels.npz",
        "lipschitz {} --center pixel.npy --within 1",
        "gsvd {} --anchor pixel.npy",
    ):
        assert "--scale 1" in " ".join(refused(command.format(model)).split())
        assert run(*command.format(model).split(), "--scale", 1).exit_code == 0
    lines = "input_shape = [1, 2, 2]", 'data = "pixels.npz"', "require = [{ min_radius = 1 }]"
    for scale, status in (("", 2), ("scale = 1", 0)):
        gate(here, "nets.py:flat", scale, *lines)
        assert run("check").exit_code == status


def test_normalised_samples_are_refused_for_a_timm_model(refused):
    require(importlib.util.find_spec("timm"), "timm is not installed")
    import timm

    torch.save(timm.create_model("test_resnet").state_dict(), "timm.pt")
    np.save("normalised.npy", np.linspace(-2, 2, 192).reshape(1, 3, 8, 8))
    model = "timm:test_resnet --weights timm.pt --input-shape 3,8,8"
    commands = "attack {} normalised.npy", "gsvd {} --anchor normalised.npy"
    for command in (*commands, "lipschitz {} --center normalised.npy --within 1"):
        assert "--mean 0 --std 1" in " ".join(refused(command.format(model)).split())


def test_a_certificate_in_normalised_units_does_not_pass_for_one_in_pixels(run):
    require(importlib.util.find_spec("timm"), "timm is not installed")
    import timm

    module = timm.create_model("test_resnet").eval()
    torch.save(module.state_dict(), "timm.pt")
    certgsvd.gsvd(certgsvd.trace(module, torch.zeros(1, 3, 8, 8)), construction="gains").save("bare.cert")
    command = "verify", "bare.cert", "timm:test_resnet", "--weights", "timm.pt"
    assert run(*command).exit_code == 1
    assert run(*command, "--mean", "0", "--std", "1").exit_code == 0
    network = certgsvd.load("timm:test_resnet", weights="timm.pt", input_shape=(3, 8, 8))
    with pytest.raises(certgsvd.InputError, match="--mean 0 --std 1"):
        certgsvd.lipschitz(network, domain=certgsvd.Domain(center=torch.full((3, 8, 8), -2), within=1))
