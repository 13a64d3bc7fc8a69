"""Attention, gates, recurrence and spelled-out norms in ONNX files, and the choice of input and output."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import nn

import certgsvd
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph import ops
from certgsvd.core.lipschitz.products import attention_ending_at
from tests.frontends.onnx_models import assert_matches_onnxruntime, load, make_model
from tests.lipschitz.ellipsoid_helpers import block_bound
from tests.nets import curves_of

SEQUENCE = ("N", 4, 6)
CAUSAL = np.tril(np.ones((4, 4), bool))


class Block(nn.Module):
    """A pre-norm block with each way to write a causal mask, an RMSNorm by hand and the tanh GELU."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(6), nn.Linear(6, 18), nn.Linear(6, 6)
        self.register_buffer("keep", torch.from_numpy(CAUSAL))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).reshape(len(x), 4, 3, 2, 3).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        heads = heads + F.scaled_dot_product_attention(q, k, v, attn_mask=self.keep.T, scale=0.3)
        heads = heads + (q @ k.transpose(-1, -2) / 2).masked_fill(~self.keep, -math.inf).softmax(-1) @ v
        x = x + heads.transpose(1, 2).flatten(2)
        return x + F.gelu(
            self.mlp(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)), approximate="tanh"
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)
        self.rnn = nn.RNN(6, 4, nonlinearity="relu", batch_first=True)
        self.gru = nn.GRU(4, 3, batch_first=True)

    def forward(self, x):
        y, (_, c) = self.lstm(x)
        return self.gru(self.rnn(y)[0])[1][-1] + c[1] + y[:, -1, 3:]


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool1d(1), nn.Conv1d(4, 2, 1), nn.SiLU(), nn.Conv1d(2, 4, 1), nn.Sigmoid()
        )

    def forward(self, x):
        return F.lp_pool1d(x * self.gate(x), 2, 2).sort(1).values


def exported(module, folder, opset, dynamo):
    """The module's export as a network, which must agree with the module itself."""
    path, x = folder / "export.onnx", 2 * torch.randn(3, 4, 6)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (x[:1],), path, opset_version=opset, dynamo=dynamo, verbose=False)
    network = certgsvd.load(path)
    torch.testing.assert_close(network(x).float(), module(x).flatten(1), rtol=1e-4, atol=1e-5)
    return network


def kinds(network):
    nodes = network.graph.nodes
    return [getattr(node.op, "kind", type(node.op).__name__) for node in nodes[1:] if not node.is_linear]


@pytest.mark.parametrize(("opset", "dynamo"), [(14, False), (18, True), (23, True)])
def test_a_transformer_block_gets_the_attention_rule_and_a_global_bound(opset, dynamo, tmp_path):
    network = exported(Block(), tmp_path, opset, dynamo)
    graph = network.graph
    assert kinds(network) == ["Normalize", *["MatMul", "Softmax", "MatMul"] * 3, "Normalize", "gelu_tanh"]
    assert sum(bool(attention_ending_at(graph, node)) for node in graph.nodes) == 3
    assert all(node.op.keep is not None for node in graph.nodes if isinstance(node.op, ops.Softmax))
    jacobian = torch.autograd.functional.jacobian(network, torch.randn(1, 4, 6).double() / 100)
    assert torch.linalg.matrix_norm(jacobian.view(24, 24), 2) <= float(block_bound(graph)) < math.inf


def test_torchs_own_encoder_layer(tmp_path):
    layer = nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True, norm_first=True)
    assert kinds(exported(layer, tmp_path, 18, True)) == [
        "Normalize",
        "MatMul",
        "Softmax",
        "MatMul",
        "Normalize",
        "gelu",
    ]


def test_recurrent_layers(tmp_path):
    assert "Multiply" in kinds(exported(Recurrent(), tmp_path, 14, False))


def test_a_gate_needs_a_box(tmp_path):
    network = exported(Excited(), tmp_path, 14, False)
    with pytest.raises(UnsupportedModel, match="--box"):
        block_bound(network.graph)
    bound = certgsvd.lipschitz(network, domain=certgsvd.Domain(0.0, 1.0), effort="fast", method="blocks")
    assert 0 < bound.lower <= bound.upper < 2


CONSTANTS = {
    "two": 2.0,
    "three": 3.0,
    "one": 1.0,
    "half": 0.5,
    "eps": 1e-3,
    "root": -0.5,
    "low": -math.inf,
    "c": 0.044715,
    "k": math.sqrt(2 / math.pi),
    "keep": CAUSAL,
    "row": (6,),
    "fill": (4, 6),
    "stack": (3, 1, 6, 2),
    "left": (2, 1, 5, 4),
    "column": CAUSAL[1, :, None],
    "flat": [-1],
    "w": (2, 9, 6),
    "r": (2, 9, 3),
    "b": (2, 18),
    "h": (2, 4, 3),
}
DEVIATION = "m = ReduceMean<axes=[{0}]>(x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean<axes=[{1}]>(s) "
ROOT = "e = Add(v, eps) q = Sqrt(e) "
SQUARES = "s = Mul(x, x) v = ReduceMean<axes=[-1]>(s) "
TANH = "a = Mul(p, k) t = Tanh(a) g = Add(t, one) u = Mul(x, half) y = Mul(u, g)"
SCORES = "t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) "
SPELLINGS = {
    DEVIATION.format(-1, -1) + ROOT + "y = Div(d, q)": ["Normalize"],
    DEVIATION.format(1, 1) + ROOT + "again = Sub(x, m) y = Div(again, q)": ["Normalize"],
    DEVIATION.format(1, 2) + ROOT + "y = Div(d, q)": ["Normalize"],
    SQUARES + ROOT + "i = Reciprocal(q) y = Mul(i, x)": ["Normalize"],
    SQUARES + "e = Add(eps, v) i = Pow(e, root) y = Mul(x, i)": ["Normalize"],
    "s = Mul(x, x) v = ReduceSum<axes=[2]>(s) " + ROOT + "y = Div(x, q)": ["Normalize"],
    DEVIATION.format(2, 2) + ROOT + "g = Mul(row, d) y = Div(g, q)": ["Normalize"],
    "z = Pow(x, three) n = Mul(c, z) o = Add(n, root) e = Add(o, half) p = Add(x, e) " + TANH: [
        "Multiply",
        "Multiply",
        "tanh",
        "Multiply",
    ],
    SQUARES + ROOT + "y = Identity(q)": ["Length"],
    "y = ReduceL2<axes=[1], keepdims=0>(x)": ["Length"],
    "y = LpPool<kernel_shape=[3], strides=[2], pads=[1, 1]>(x)": ["Length"],
    "y = GlobalLpPool(x)": ["Length"],
    "z = Pow(x, three) n = Mul(c, z) p = Add(x, n) " + TANH: ["gelu_tanh"],
    "z = Mul(x, c) n = Mul(z, x) o = Add(n, one) p = Mul(x, o) " + TANH: ["gelu_tanh"],
    "z = Mul(x, x) n = Mul(c, z) p = Add(x, n) " + TANH: ["Multiply", "tanh", "Multiply"],
    "n = Relu(x) g = Sigmoid(n) y = Mul(x, g)": ["relu", "sigmoid", "Multiply"],
    "g = HardSigmoid<beta=0.4>(x) y = Mul(x, g)": ["clamp", "Multiply"],
    SCORES + "m = Where(keep, s, low) n = Add(m, two) y = Softmax<axis=2>(n)": ["MatMul", "Softmax"],
    "y = Where(column, fill, x)": [],
    "n = Neg(x) y = Where(column, n, x)": [],
    "y = MatMul(x, stack)": [],
    "y = MatMul(left, x)": [],
    "v = Reshape(x, flat) y = MatMul(v, v)": ["MatMul"],
    'y = Einsum<equation="bij,bkj->bik">(x, x)': ["MatMul"],
    "t = Tanh(x) y = Max(x, t, row)": ["tanh", "leaky_relu", "clamp"],
    "y = ReduceMin<axes=[1]>(x)": ["MaxPool"],
}


@pytest.mark.parametrize("body", SPELLINGS)
def test_each_spelling_matches_onnxruntime_with_these_nonlinear_nodes(body, tmp_path):
    model = make_model(body, (1, 4, 6), 12, **CONSTANTS)
    network = load(model, tmp_path)
    assert_matches_onnxruntime(network, model)
    assert kinds(network) == SPELLINGS[body]
    assert any("taken as exact" in line for line in network.graph.assumptions) == (
        "gelu_tanh" in kinds(network)
    )


@pytest.mark.parametrize("reset", [0, 1])
def test_a_gru_in_both_directions_from_a_given_state(reset, tmp_path):
    attributes = f'hidden_size=3, direction="bidirectional", linear_before_reset={reset}'
    model = make_model(f'y = GRU<{attributes}>(x, w, r, b, "", h)', (1, 4, 6), **CONSTANTS)
    assert_matches_onnxruntime(load(model, tmp_path), model)


def test_a_root_of_another_tensor_is_not_taken_for_a_norm(tmp_path):
    for body in (
        DEVIATION.format(2, 2) + ROOT + "y = Div(x, q)",
        SQUARES + ROOT + "n = Add(x, eps) y = Div(n, q)",
    ):
        assert "reciprocal" in curves_of(load(make_model(body, SEQUENCE, 12, **CONSTANTS), tmp_path))


def test_maxmin_keeps_a_bound_of_one(tmp_path):
    body = "a, b = Split<axis=1>(x) u = Max(a, b) v = Min(a, b) y = Concat<axis=1>(u, v)"
    assert 1 <= float(block_bound(load(make_model(body, ("N", 6), 13), tmp_path).graph)) < 1.00001


def two_ports():
    model = make_model("p = Mul(x, gain) y = Relu(p) z = Neg(x)", ("N", 3))
    model.graph.input.append(helper.make_tensor_value_info("gain", TensorProto.FLOAT, ("N", 3)))
    model.graph.output.append(helper.make_empty_tensor_value_info("z"))
    return model


@pytest.mark.parametrize(
    ("ports", "expected"),
    [
        ({"output": "y", "fixed": {"gain": torch.tensor([[2, 3, 4]])}}, [2, 0, 4]),
        ({"output": "0", "input": "gain", "fixed": {"0": torch.tensor([5.0, -6, 7])}}, [5, 6, 7]),
        ({"output": "p", "fixed": {"gain": torch.ones(3)}}, [1, -1, 1]),
        ({"output": "z"}, [-1, 1, -1]),
        ({"output": "y", "input": "p"}, [1, 0, 1]),
    ],
)
def test_one_input_and_one_output_are_chosen(ports, expected, tmp_path):
    network = load(two_ports(), tmp_path, **ports)
    x = torch.tensor([[1.0, -1, 1]] * 2)
    assert network(x).tolist() == network.original(x).tolist() == [expected] * 2
    assert f"The output is '{ports['output']}'." in network.graph.assumptions


@pytest.mark.parametrize(
    ("ports", "cause"),
    [
        ({}, "'y', 'z' with --output-name"),
        ({"output": "q"}, "no output 'q'"),
        ({"output": "y"}, "--fix gain=FILE"),
        ({"output": "y", "input": "q"}, "no input 'q'"),
        ({"output": "y", "fixed": {"gain": torch.ones(2, 3)}}, r"shape \(1,3\)"),
        ({"output": "z", "input": "gain", "fixed": {"x": torch.ones(3)}}, "does not depend on 'gain'"),
    ],
)
def test_a_wrong_choice_names_the_way_out(ports, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(two_ports(), tmp_path, **ports)


def test_a_text_model_is_certified_from_its_embeddings_on(tmp_path):
    model = make_model("vectors = Gather(table, x) y = Tanh(vectors)", ("N", 5), table=(9, 2))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    with pytest.raises(InputError, match="from the embeddings on, with --input vectors"):
        load(model, tmp_path)
    assert load(model, tmp_path, input="vectors").input_shape == (5, 2)
