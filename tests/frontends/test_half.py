"""16-bit models: the types that they compute in, their graphs, and their own runs."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

from certgsvd import load, load_bare, trace
from certgsvd.core.certificate.digest import graph_digest
from certgsvd.core.errors import InputError, UnsupportedModel

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.layer, x)


def mixed_layers():
    attention = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    sequence = nn.Unflatten(1, (2, 4)), attention, nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.RMSNorm(4)
    return nn.Sequential(nn.Linear(4, 8), *sequence, nn.Flatten()).eval()


@pytest.mark.parametrize("dtype", [HALF, BRAIN])
def test_the_graph_is_that_of_the_widened_model_and_the_original_is_not_widened(dtype):
    module = mixed_layers().to(dtype)
    network, wide = trace(module, X), trace(copy.deepcopy(module).float(), X)
    assert graph_digest(network.graph) == graph_digest(wide.graph)
    assert network.graph.assumptions == wide.graph.assumptions
    assert dtype in network.dtypes and wide.dtypes == {SINGLE}
    with torch.no_grad():
        assert torch.equal(network.original(X), module(X.to(dtype)).float())


@pytest.mark.parametrize(
    ("module", "example", "dtypes"),
    [
        (nn.Tanh(), HALF, {HALF}),
        (nn.Tanh(), DOUBLE, {SINGLE}),
        (nn.Linear(4, 2), HALF, {SINGLE}),
        (nn.Linear(4, 2).double(), SINGLE, {DOUBLE}),
        (Around(lambda layer, x: layer(x.float())), BRAIN, {BRAIN, SINGLE}),
        (Around(lambda layer, x: layer(x.half()).float().tanh()).half(), SINGLE, {HALF, SINGLE}),
        (Around(lambda layer, x: layer(x.float().tanh().to(x.dtype))).bfloat16(), SINGLE, {BRAIN, SINGLE}),
        (Around(lambda layer, x: x @ layer.weight.half().float()), SINGLE, {SINGLE}),
    ],
)
def test_the_types_that_a_module_computes_in(module, example, dtypes):
    assert trace(module, X.to(example)).dtypes == dtypes


def test_autocast_inside_forward_is_refused():
    module = Around(torch.autocast("cpu", BRAIN)(lambda layer, x: layer(x)))
    with pytest.raises(UnsupportedModel, match="bfloat16"):
        trace(module, X)


def test_a_constant_is_worked_out_at_16_bits():
    module = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).bfloat16()
    assert torch.equal(trace(module, X).graph.output.op.weight, module.weight.double())


def test_a_constant_that_goes_by_the_type():
    network = trace(Around(lambda layer, x: x / torch.finfo(x.dtype).eps ** 0.5).half(), X)
    assert torch.equal(network(X), 32 * X.double())


def test_a_16_bit_model_that_its_graph_does_not_follow_is_refused():
    module = Around(lambda layer, x: 2 * x if x.dtype == HALF and torch.compiler.is_exporting() else x)
    with pytest.raises(InputError, match="differs from the original"):
        trace(module.half(), X)


@pytest.mark.parametrize("dtype", [HALF, BRAIN])
def test_the_default_eps_of_an_rms_norm(dtype):
    module, x = nn.RMSNorm(4).to(dtype), (X * 1e-3).to(dtype)
    torch.testing.assert_close(trace(module, x)(x).to(dtype), module(x))


@pytest.mark.parametrize("loader", [load, load_bare])
@pytest.mark.parametrize(("built", "stored"), [(HALF, SINGLE), (HALF, HALF), (SINGLE, HALF)])
def test_a_factory_keeps_its_type_whatever_the_checkpoint(loader, built, stored, tmp_path):
    (tmp_path / "net.py").write_text(f"import torch\ndef build(): return torch.nn.Linear(4, 2).to({built})")
    trained = nn.Linear(4, 2).to(stored)
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    model = loader(f"{tmp_path}/net.py:build", weights=tmp_path / "weights.pt", input_shape=(4,))
    assert torch.equal(model.original(X), trained.to(built)(X.to(built)).float())
    if loader is load:
        assert model.dtypes == {built}
        assert torch.equal(model.graph.output.op.weight, trained.weight.double())


def test_an_exported_program(tmp_path):
    module = Around(lambda layer, x: layer(x.float().tanh().to(x.dtype)))
    nn.utils.parametrizations.weight_norm(module.layer).half()
    torch.export.save(torch.export.export(module, (X.half(),)), tmp_path / "net.pt2")
    network = load(tmp_path / "net.pt2", trust_pickle=True)
    assert network.dtypes == {HALF, SINGLE}
    assert torch.equal(network.graph.output.op.weight, module.layer.weight.double())
    for model in (network, load_bare(tmp_path / "net.pt2", trust_pickle=True)):
        assert torch.equal(model.original(X), module(X.half()).float())


@pytest.mark.parametrize(("kind", "dtype"), [(TensorProto.FLOAT16, HALF), (TensorProto.BFLOAT16, BRAIN)])
def test_onnx(kind, dtype, tmp_path):
    nodes = [helper.make_node("Add", ["x", "b"], ["h"]), helper.make_node("Cast", ["h"], ["y"], to=11)]
    x, y = (
        helper.make_tensor_value_info(*port, ["N", 2]) for port in (("x", kind), ("y", TensorProto.DOUBLE))
    )
    graph = helper.make_graph(
        nodes, "sum", [x], [y], [helper.make_tensor("b", kind, [2], np.float32([0, 0.125]))]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "net.onnx")
    network = load(tmp_path / "net.onnx")
    assert (network.dtypes, network.graph.assumptions) == ({dtype, DOUBLE}, ())
    sample = torch.tensor([[1024.25, 1024.0]])
    assert network(sample).tolist() == [[1024.25, 1024.125]]
    for model in (network, load_bare(tmp_path / "net.onnx")):
        # On a CPU, onnxruntime keeps float32 between float16 nodes.
        assert model.original(sample).tolist() in ([[1024, 1024]], [[1024, 1024.125 if dtype == HALF else 0]])
