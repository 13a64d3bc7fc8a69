"""Refusals name their true cause."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import certgsvd
from certgsvd import InputError
from certgsvd.faults import users_cause
from certgsvd.frontends.builder import Builder


def saved(folder, nodes, shape, **weights):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx")
    return folder / "model.onnx"


def test_an_onnx_input_with_no_batch_axis(tmp_path):
    nodes = [helper.make_node("Reshape", ["x", "flat"], ["y"])]
    path = saved(tmp_path, nodes, [3, 2, 2], flat=np.array([1, 12]))
    with pytest.raises(InputError, match="no batch axis, pass --input-shape 3,2,2"):
        certgsvd.load(path)
    assert certgsvd.load(path, input_shape=(3, 2, 2)).output_size == 12


def test_an_example_with_no_batch_axis():
    with pytest.raises(InputError, match=r"\(3, 2\) has no batch axis"):
        certgsvd.radius(nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), torch.zeros(3, 2))


def test_a_cast_to_integers_is_not_blamed_on_precision(tmp_path):
    class Truncating(nn.Module):
        def forward(self, x):
            return x.long().float()

    nodes = [
        helper.make_node("Cast", ["x"], ["whole"], to=TensorProto.INT64),
        helper.make_node("Cast", ["whole"], ["y"], to=TensorProto.FLOAT),
    ]
    for model in (saved(tmp_path, nodes, [1, 2]), Truncating()):
        with pytest.raises(InputError, match=r"converts to (torch.)?int64.*take that step out"):
            certgsvd.lipschitz(model, torch.zeros(1, 2))


def test_a_lack_of_memory_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(Builder, "activation", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    for model in (saved(tmp_path, [helper.make_node("Relu", ["x"], ["y"])], [1, 2]), nn.ReLU()):
        with pytest.raises(MemoryError) as caught:
            certgsvd.lipschitz(model, torch.zeros(1, 2))
        assert users_cause(caught.value).startswith("out of memory")


def test_a_folder_is_called_a_folder(tmp_path, net):
    (folder := tmp_path / "model.onnx").mkdir()
    for call in (
        certgsvd.load,
        lambda path: certgsvd.verify(path, net),
        lambda path: certgsvd.load(path.parent),
    ):
        with pytest.raises(InputError, match="is a folder, where"):
            call(folder)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="give it as hf:"):
        certgsvd.load(tmp_path)
