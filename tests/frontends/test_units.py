"""Samples and results are in the units that the user means."""

import importlib.util
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import certgsvd
from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.errors import InputError
from certgsvd.frontends.data import read_data, read_sample
from certgsvd.frontends.published import as_certified
from certgsvd.frontends.units import require_meant_units
from tests.conftest import require

UNSTATED = SimpleNamespace(mean=None, std=None)


def whole(shape, peak, dtype=np.float32):
    values = np.random.default_rng(0).integers(0, peak, (3, *shape))
    values.reshape(3, -1)[:, 0] = peak
    return values.astype(dtype)


@pytest.mark.parametrize(
    ("shape", "peak", "dtype"),
    [((1, 4, 4), 9, "f4"), ((28, 28), 90, "f2"), ((784,), 90, "i8"), ((192,), 90, "u2"), ((5,), 255, "f8")],
)
def test_whole_numbered_images_need_a_scale(shape, peak, dtype, tmp_path):
    x = whole(shape, peak, dtype)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "one.npy", x[0])
    np.savetxt(tmp_path / "x.csv", x.reshape(3, -1), delimiter=",")
    for read, name in ((read_data, "x.npy"), (read_data, "x.csv"), (read_sample, "one.npy")):
        with pytest.raises(InputError, match=r"--scale 255.*--scale 1"):
            read(tmp_path / name, shape)
    assert read_data(tmp_path / "x.npy", shape, scale=1).x.max() == peak


@pytest.mark.parametrize(
    "x",
    [
        whole((1, 8, 8), 1),
        whole((12,), 100),
        whole((100,), 20),
        whole((1, 8, 8), 300),
        whole((1, 8, 8), 200) - 1e-3,
        whole((1, 8, 8), 4) - 2,
    ],
)
def test_other_samples_do_not(x, tmp_path):
    np.save(tmp_path / "x.npy", x)
    assert np.array_equal(read_data(tmp_path / "x.npy", x.shape[1:]).x, x)


def test_the_ways_to_mean_raw_pixels_in_python():
    x = torch.tensor(whole((1, 4, 4), 255)).double()
    network = certgsvd.trace(nn.Flatten(), x)
    for domain in (certgsvd.Domain(), certgsvd.Domain(0, 1000).fitted((1, 4, 4))):
        with pytest.raises(InputError, match="raw_pixels=True"):
            require_meant_units(x, network, domain)
    require_meant_units(x, network, raw_pixels=True)
    require_meant_units(x, network, certgsvd.Domain(0, 255).fitted((1, 4, 4)))
    require_meant_units(x, certgsvd.trace(nn.Flatten(), x, std=255))


@pytest.fixture(scope="module")
def timm_model(tmp_path_factory):
    """The module, and a function that loads it."""
    require(importlib.util.find_spec("timm"), "timm is not installed")
    import timm

    module, path = timm.create_model("test_resnet").eval(), tmp_path_factory.mktemp("timm") / "weights.pt"
    torch.save(module.state_dict(), path)
    options = {"weights": path, "input_shape": (3, 16, 16)}
    return module, lambda loader=certgsvd.load, **more: loader("timm:test_resnet", **options, **more)


@pytest.mark.parametrize("loader", [certgsvd.load, certgsvd.load_bare])
def test_timm_takes_pixels(timm_model, loader):
    (module, load), x = timm_model, torch.rand(2, 3, 16, 16)
    mean, std = (torch.tensor(module.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    model = load(loader)
    assert model.default_normalization
    torch.testing.assert_close(model(x).float(), module((x - mean) / std))


def test_normalised_samples_need_mean_0_and_std_1(timm_model):
    (module, load), x = timm_model, torch.rand(2, 3, 16, 16)
    default, idle = load(), load(mean=0, std=1)
    require_meant_units(x, default)
    require_meant_units(2 * x - 1, idle)
    for wrong in (x - 0.5, 255 * x):
        with pytest.raises(InputError, match="--mean 0 --std 1"):
            require_meant_units(wrong, default, raw_pixels=True)

    plain = graph_digest(certgsvd.trace(module, x).graph)
    for network in (default, idle):
        assert as_certified(network, SimpleNamespace(mean=network.mean, std=network.std), True) is network
        bare = as_certified(network, UNSTATED, True)
        assert (graph_digest(bare.graph), bare.mean, bare.std) == (plain, None, None)
        torch.testing.assert_close(bare.original(x), module(x))


@pytest.mark.parametrize("call", ["lipschitz", "jacobian", "output_range", "gsvd", "anchored_gsvd"])
def test_a_normalised_centre_is_refused_by_every_call_on_a_domain(call):
    plain = certgsvd.trace(nn.Linear(2, 2), torch.zeros(1, 2))
    pixels = replace(plain, default_normalization=True)

    def around(network, center):
        return getattr(certgsvd, call)(
            network, domain=certgsvd.Domain(center=center, within=0.1), effort="fast"
        )

    for center in ([0.5, -1.0], np.array([0.5, 2.0]), torch.tensor([0.5, -1.0])):
        with pytest.raises(InputError, match="--mean 0 --std 1"):
            around(pixels, center)
    with pytest.raises(InputError, match="the centre has shape"):
        around(pixels, [])
    around(pixels, [0.5, 1.0])
    around(plain, [0.5, -1.0])


def test_a_normalisation_that_the_user_gave_is_never_dropped():
    module, x = nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), torch.zeros(1, 2, 2)
    given = certgsvd.trace(module, x, mean=0, std=2)
    assert as_certified(given, UNSTATED, True) is given
    bare = as_certified(certgsvd.trace(module, x, mean=0, std=1), UNSTATED, False)
    assert graph_digest(bare.graph) == graph_digest(certgsvd.trace(module, x).graph)


def test_hf_takes_pixels_as_its_processor_does(tmp_path):
    require(importlib.util.find_spec("transformers"), "transformers is not installed")
    import transformers

    config = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1])
    module = transformers.ResNetForImageClassification(config).eval()
    module.save_pretrained(tmp_path)
    name, image = f"hf:{tmp_path}", np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    x = torch.tensor(image).permute(2, 0, 1)[None] / 255
    assert not certgsvd.load_bare(name, input_shape=(3, 8, 8)).default_normalization

    stated = {"image_mean": [0.48145466, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3], "do_resize": False}
    for changes in ({"do_normalize": False}, {"rescale_factor": 1 / 127.5}, {}):
        processor = transformers.ViTImageProcessor(**stated, **changes)
        processor.save_pretrained(tmp_path)
        expected = module(**processor(image, return_tensors="pt")).logits
        model = certgsvd.load_bare(name, input_shape=(3, 8, 8))
        torch.testing.assert_close(model(x), expected, rtol=1e-3, atol=1e-4)
    assert certgsvd.load(name, input_shape=(3, 8, 8)).mean == (0.48145466, 0.4, 0.3)

    (tmp_path / "preprocessor_config.json").write_text("{")
    with pytest.raises(InputError, match="--mean and --std"):
        certgsvd.load(name, input_shape=(3, 8, 8))
