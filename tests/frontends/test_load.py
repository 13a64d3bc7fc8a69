import importlib.util
import sys

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.frontends.load import load
from tests.conftest import require

FACTORY = """
from torch import nn
from neighbour_of_the_factory import WIDTH

print("building")

def build():
    return nn.Sequential(nn.Linear(3, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, 2))

def needs_arguments(width):
    pass

def not_a_module():
    return 3
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "factory_of_the_test.py").write_text(FACTORY)
    (tmp_path / "neighbour_of_the_factory.py").write_text("WIDTH = 4")
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    (tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_computes(network, module):
    x = torch.randn(5, *network.input_shape)
    for count in (1, 5):
        expected = module.eval()(x[:count])
        assert torch.allclose(network(x[:count]).float(), expected, atol=1e-5)
        assert torch.allclose(network.original(x[:count]), expected, atol=1e-5)


@pytest.mark.parametrize("model", ["factory_of_the_test.py:build", "factory_of_the_test:build"])
def test_a_factory_with_weights_is_certified_in_eval_mode(model, folder, capsys):
    trained = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    trained(torch.randn(8, 3))
    torch.save(trained.state_dict(), "weights.pt")
    path = list(sys.path)
    network = load(model, weights="weights.pt", input_shape=(3,))
    assert_computes(network, trained)
    assert (network.name, network.graph.assumptions) == (model, ())
    assert capsys.readouterr().out == ""
    assert sys.path == path


def test_a_factory_without_weights_is_seeded_and_says_so(folder):
    first = load(f"{folder}/factory_of_the_test.py:build", input_shape=[3], untrained=True)
    x, state = torch.randn(2, 3), torch.get_rng_state()
    second = load("factory_of_the_test.py:build", input_shape=[3], untrained=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first(x), second(x))
    assert "untrained" in first.graph.assumptions[0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("absent.onnx", {}, "not a file"),
        ("absent.py:build", {}, "not a file"),
        ("no_such_module_here:build", {}, "ModuleNotFoundError"),
        ("exits.py:build", {}, "SystemExit"),
        ("factory_of_the_test.py", {}, r"\.py:build"),
        ("factory_of_the_test.py:absent", {}, "has no 'absent'"),
        ("factory_of_the_test.py:needs_arguments", {}, "no arguments"),
        ("factory_of_the_test.py:not_a_module", {}, "must return a torch.nn.Module"),
        ("factory_of_the_test.py:build", {}, "--input-shape"),
        ("factory_of_the_test.py:build", {"input_shape": (7,)}, "layer '0'.*input shape"),
        ("factory_of_the_test.py:build", {"input_shape": (10**6, 10**6)}, "past the limit"),
        ("factory_of_the_test.py:build", {"input_shape": (3,), "weights": "exits.py"}, "safetensors"),
        ("weights.pth", {}, "--weights weights.pth"),
        ("model.h5", {}, "timm:NAME"),
        ("cut.pt2", {}, "--trust-pickle"),
        ("cut.pt2", {"trust_pickle": True}, "truncated"),
        ("cut.pt2", {"weights": "weights.pt"}, "drop --weights"),
    ],
)
def test_bad_input(model, options, message, folder):
    with pytest.raises(InputError, match=message):
        load(model, **options)


def saved(module, example, folder, **options):
    torch.export.save(torch.export.export(module, (example,), **options), folder / "model.pt2")
    return folder / "model.pt2"


@pytest.mark.parametrize(
    ("batch", "sizes"),
    [(1, None), (3, None), (3, torch.export.Dim.DYNAMIC), (3, torch.export.Dim("batch", min=3, max=4))],
)
def test_exported_programs(batch, sizes, tmp_path):
    module = nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(9, 2)).eval()
    shapes = ({0: sizes},)
    path = saved(module, torch.zeros(batch, 2, 4), tmp_path, dynamic_shapes=shapes)
    network = load(path, trust_pickle=True)
    assert network.input_shape == (2, 4)
    assert network.graph.output.name == "3"
    assert_computes(network, module)


def test_a_half_precision_program_of_open_size(tmp_path):
    module = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten()).half()
    shapes = ({2: torch.export.Dim.DYNAMIC},)
    path = saved(module, torch.zeros(1, 2, 8).half(), tmp_path, dynamic_shapes=shapes)
    for shape in (None, (3, 8)):
        with pytest.raises(InputError, match="--input-shape"):
            load(path, input_shape=shape, trust_pickle=True)
    network, x = load(path, input_shape=(2, 5), trust_pickle=True), torch.randn(3, 2, 5)
    assert torch.equal(network.original(x), module(x.half()).float())
    assert torch.allclose(network(x).float(), module.float()(x), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "cause"), [(nn.BatchNorm1d(4), "eval"), (nn.Dropout(), "eval"), (nn.Softmax(0), "mixes")]
)
def test_a_program_that_is_not_one_function_of_a_sample(layer, cause, tmp_path):
    path = saved(nn.Sequential(nn.Linear(4, 4), layer), torch.zeros(2, 4), tmp_path)
    with pytest.raises(UnsupportedModel, match=f"layer '1'.*{cause}"):
        load(path, trust_pickle=True)


def test_onnx(corpus):
    assert load(corpus / "mnist_256x2.onnx").output_size == 10


def test_timm_with_local_weights(tmp_path):
    require(importlib.util.find_spec("timm"), "timm is not installed")
    import timm

    module = timm.create_model("test_resnet")
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    network = load("timm:test_resnet", weights=tmp_path / "weights.pt", mean=0, std=1)
    assert network.input_shape == module.pretrained_cfg["input_size"]
    assert_computes(network, module)
    with pytest.raises(InputError, match="check the name"):
        load("timm:no_such_architecture")


def test_timm_has_an_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        load("timm:resnet18")


def test_a_mean_and_a_deviation_may_be_plain_numbers():
    module, x = torch.nn.Linear(3, 2).eval(), torch.rand(4, 3)
    network = certgsvd.trace(module, x, mean=0.5, std=2)
    assert (network.mean, network.std) == ((0.5,), (2.0,))
    torch.testing.assert_close(network(x).float(), module((x - 0.5) / 2))
