"""The onnx package's own test cases for every op that we accept: each matches or is refused."""

import pkgutil
import runpy
import warnings
from collections import Counter

import numpy as np
import onnx.backend.test.case.node as node_cases
import torch
from onnx import TensorProto, defs, helper, numpy_helper

from certgsvd.errors import InputError
from certgsvd.frontends.onnx.lowering import LOWERINGS
from tests.frontends.onnx_models import load

# Cast's cases feed NaNs; GlobalLpPool has none; the others are supported only in company.
WITHOUT_MATCHES = {
    "Cast",
    "Constant",
    "Shape",
    "Size",
    "Erf",
    "Sign",
    "Sqrt",
    "Reciprocal",
    "IsNaN",
    "TopK",
    "GlobalLpPool",
}
LEAST_MATCHES = 430
# The onnx package's newest opset is often ahead of onnxruntime.
NEWEST_OPSET = defs.onnx_opset_version() - 1


def collect(monkeypatch):
    """Running a case module calls `expect` for each of its cases. Running them all would take long."""
    cases, wanted = [], {op.lower() for op in set(LOWERINGS) - WITHOUT_MATCHES}

    def record(node, inputs, outputs, name, opset_imports=(), **_):
        arrays = [
            numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in (*inputs, outputs[0])
        ]
        if node.op_type in LOWERINGS and all(isinstance(v, np.ndarray | np.generic) for v in arrays):
            opset = opset_imports[0].version if opset_imports else defs.get_schema(node.op_type).since_version
            cases.append((name, node, opset, [np.array(array) for array in arrays]))

    monkeypatch.setattr(node_cases, "expect", record)
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                runpy.run_module(f"{node_cases.__name__}.{module.name}")
    return cases


def as_model(node, opset, position, x, constants):
    """The node with one input as the model's, and the others as weights."""
    others = list(filter(None, node.input))
    first = others.pop(position)
    graph = helper.make_graph(
        [node],
        "case",
        [helper.make_tensor_value_info(first, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(next(filter(None, node.output)))],
        [numpy_helper.from_array(array, name) for name, array in zip(others, constants, strict=True)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", min(max(opset, 8), NEWEST_OPSET))])


def test_each_case_matches_or_is_refused(monkeypatch, tmp_path):
    matches = Counter()
    for name, node, opset, (*inputs, expected) in collect(monkeypatch):
        position = int(node.op_type == "Where")  # Its first input is the condition.
        if not inputs or not (x := inputs.pop(position)).size or not np.isfinite(x.astype(float)).all():
            continue
        try:
            network = load(as_model(node, opset, position, x, inputs), tmp_path, input_shape=x.shape)
        except InputError:
            continue
        actual = network(torch.from_numpy(x.astype(np.float64))[None]).reshape(network.graph.output.shape)
        tolerance = 1e-4 if min(x.itemsize, expected.itemsize) >= 4 else 2e-2
        assert actual.shape == expected.shape, name
        np.testing.assert_allclose(actual, expected.astype(float), tolerance, tolerance, err_msg=name)
        matches[node.op_type] += 1
    assert set(matches) == set(LOWERINGS) - WITHOUT_MATCHES
    assert matches.total() >= LEAST_MATCHES
