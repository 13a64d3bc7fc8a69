"""The execution model against the float32 kernels of torch and onnxruntime, on hostile inputs."""

import math
from functools import partial

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from certgsvd.core.crown.region import Region
from certgsvd.core.graph.evaluate import evaluate
from tests.crown.passes import node_ranges
from tests.graph.test_execution import errors_at
from tests.nets import build

WIDTH = 259
ONES = torch.ones(WIDTH)


def curve(kind, *parameters):
    return lambda b, x: b.activation(x, kind, *parameters)


def length(x):
    return x.norm(dim=-1, keepdim=True)


# Each op: its node, torch's kernel, and the ONNX op with its attributes.
KERNELS = {
    "tanh": (curve("tanh"), torch.tanh, "Tanh", {}),
    "sin": (curve("sin"), torch.sin, "Sin", {}),
    "cos": (curve("cos"), torch.cos, "Cos", {}),
    "reciprocal": (curve("reciprocal"), torch.reciprocal, "Reciprocal", {}),
    "sigmoid": (curve("sigmoid"), torch.sigmoid, "Sigmoid", {}),
    "softplus": (curve("softplus"), F.softplus, "Softplus", {}),
    "gelu": (curve("gelu"), F.gelu, "Gelu", {}),
    "gelu_tanh": (curve("gelu_tanh"), partial(F.gelu, approximate="tanh"), "Gelu", {"approximate": "tanh"}),
    "mish": (curve("mish"), F.mish, "Mish", {}),
    "hardswish": (curve("hardswish"), F.hardswish, "HardSwish", {}),
    "elu": (curve("elu", 1.7), partial(F.elu, alpha=1.7), "Elu", {"alpha": 1.7}),
    "leaky_relu": (curve("leaky_relu", 0.01), F.leaky_relu, "LeakyRelu", {}),
    "softmax": (lambda b, x: b.softmax(x, -1), lambda x: x.softmax(-1), "Softmax", {}),
    "log softmax": (lambda b, x: b.softmax(x, -1, log=True), lambda x: x.log_softmax(-1), "LogSoftmax", {}),
    "length": (lambda b, x: b.length(x), length, "ReduceL2", {}),
    "layer norm": (
        lambda b, x: b.normalize(x, 1e-5, True),
        lambda x: F.layer_norm(x, [WIDTH]),
        "LayerNormalization",
        {},
    ),
    "group norm": (
        lambda b, x: b.normalize(x, 1e-5, True),
        lambda x: F.group_norm(x, 1),
        "LayerNormalization",
        {},
    ),
}


def in_onnxruntime(op, attributes, x):
    inputs = {"x": x} | {"LayerNormalization": {"scale": ONES}, "ReduceL2": {"axes": torch.tensor([1])}}.get(
        op, {}
    )
    helper, arrays = onnx.helper, {name: value.numpy() for name, value in inputs.items()}
    graph = helper.make_graph(
        [helper.make_node(op, list(arrays), ["y"], **attributes)],
        op,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(value, name) for name, value in arrays.items() if name != "x"],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"x": arrays["x"]})[0])


def hostile_rows():
    """Every scale, alone and on offsets that make sums cancel, with and without a deep mask."""
    scales = torch.cat([torch.logspace(-44, 38, 83), torch.logspace(-1, 2.2, 40)])[:, None]
    rows = torch.cat([shift + scales * torch.randn(len(scales), WIDTH) for shift in (0, 3, -50, 1e4)])
    return torch.cat([rows, rows - 1e9 * (torch.rand(rows.shape) < 0.5)])


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_stays_within_its_error(name):
    body, in_torch, op, attributes = KERNELS[name]
    graph, x = build((WIDTH,), body).graph, hostile_rows()
    error, exact = errors_at(graph, x)[-1], evaluate(graph, x.double())
    assert error.isfinite().float().mean() > 0.25
    for executed in (in_torch(x), in_onnxruntime(op, attributes, x)):
        assert (((executed - exact).abs() <= error) | error.isinf()).all()


@pytest.mark.parametrize("scale", [1e-22, 1.0, 10.0])
@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_stays_within_the_ranges(scale, causal):
    keep = torch.ones(600, 600).tril() > 0 if causal else None

    def body(b, x):
        q, k, v = (b.rearrange(x, lambda at, i=i: at[i]) for i in range(3))
        scores = b.affine(b.matmul(q, b.rearrange(k, lambda at: at.mT)), scale=3**-0.5)
        return b.matmul(b.softmax(scores, -1, keep=keep), v)

    graph, x = build((3, 1, 600, 3), body).graph, scale * torch.randn(1, 3, 1, 600, 3)
    region = Region(x.double(), torch.zeros(1).double(), math.inf)
    low, high = node_ranges(graph, region, arithmetic="float32", work=0)[graph.output.index]
    executed = F.scaled_dot_product_attention(*x.unbind(1), is_causal=causal)
    assert ((low <= executed) & (executed <= high)).all() and (high - low).max() < 0.5 * scale + 1e-9
