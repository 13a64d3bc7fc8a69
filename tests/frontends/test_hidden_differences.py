"""Models that would be read as another function, in a way that ordinary inputs do not show."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import certgsvd
from certgsvd.core.errors import InputError, UnsupportedModel
from tests.frontends.onnx_models import assert_matches_onnxruntime, load, make_model
from tests.frontends.test_pytorch_trace import Apply


def parsed(body, functions="", opsets='"": 18, "own": 1, "com.microsoft": 1'):
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{opsets}]> model (float[1,4] x) => (float[] y) "
        f"<float w = {{2}}, int64[3] s = {{1, 2, 2}}> {{ {body} }} {functions}"
    )


def function(domain, text):
    return f'<domain: "{domain}", opset_import: ["": 18, "own": 1]> {text} '


LEAKY = function("own", "Leaky <slope: float = 5.0> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")
OUTER = function("own", "Outer <steep> (a) => (b) { b = own.Leaky<slope: float = @steep>(a) }")


@pytest.mark.parametrize("call", ["Leaky", "Leaky<slope=3.0>", "Outer<steep=3.0>"])
def test_a_function_keeps_its_defaults(call, tmp_path):
    model = parsed(f"n = own.{call}(x) m = Neg(x) p = own.Leaky(m) y = Add(n, p)", LEAKY + OUTER)
    assert_matches_onnxruntime(load(model, tmp_path), model)


AMBIGUOUS = {
    "domain ''": parsed("y = Relu(x)", function("", "Relu (a) => (b) { b = Neg(a) }")),
    "domain 'com.microsoft'": parsed(
        "y = com.microsoft.Gelu(x)", function("com.microsoft", "Gelu (a) => (b) { b = Neg(a) }")
    ),
    "leaves out the attribute 'steep'": parsed("y = own.Outer(x)", LEAKY + OUTER),
    "declares the opsets": parsed("r = Reshape(x, s) y = Softmax(r)", opsets='"": 18, "": 11'),
    "'w' twice": parsed("y = Mul(x, w) w = Constant<value_float=3.0>()"),
    "one value": parsed("c = Constant<value_floats=[2.0], value_float=3.0>() y = Mul(x, c)"),
}


@pytest.mark.parametrize(("cause", "model"), AMBIGUOUS.items(), ids=AMBIGUOUS)
def test_a_file_that_runtimes_read_otherwise_is_refused(cause, model, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(model, tmp_path)


SYMMETRIC = 'coordinate_transformation_mode="half_pixel_symmetric", nearest_mode="floor"'
DISPUTED = [
    ("y = MaxPool<kernel_shape=[3], strides=[2], ceil_mode=2>(x)", 21, "ceil_mode = 2"),
    ("y = ReduceSum<keepdims=2>(x, last)", 21, "keepdims = 2"),
    ('y = AveragePool<kernel_shape=[1], strides=[4], auto_pad="SAME_UPPER">(x)', 21, "stride exceeds"),
    ('y = Conv<strides=[4], auto_pad="SAME_LOWER">(x, w)', 21, "stride exceeds"),
    ("y = Pad(x, crop)", 21, "crops more"),
    (f'y = Resize<{SYMMETRIC}>(x, "", "", sizes)', 21, "nearest entry"),
    ('y, "", "", "", "" = BatchNormalization(x, one, one, one, one)', 9, "eval mode"),
    ("c = Unsqueeze<axes=[2, 0]>(column) y = Add(x, c)", 11, "this constant"),
    ("c = Squeeze(column, none) y = Add(x, c)", 21, "this constant"),
    ("c = Slice(column, last, largest, last, last) y = Concat<axis=1>(x, c)", 21, "this constant"),
    ("c = Slice(column, before, before, last, last) y = Concat<axis=1>(x, c)", 21, "this constant"),
]


@pytest.mark.parametrize(("body", "opset", "cause"), DISPUTED)
def test_a_node_that_runtimes_read_otherwise_is_refused_without_the_replay(body, opset, cause, tmp_path):
    model = make_model(
        body, (1, 1, 12), opset, w=(1, 1, 1), one=[1.0], column=(1, 12), crop=[0, 0, 20, 0, 0, -13],
        sizes=[1, 1, 4], last=[-1], before=[-99], largest=[2**63 - 1], none=np.zeros(0, np.int64),
    )  # fmt: skip
    with pytest.raises(UnsupportedModel, match=cause):
        load(model, tmp_path)


@pytest.mark.parametrize("batch", ["N", 3])
@pytest.mark.parametrize("hidden", ["h = Mul(m, tiny)", "d = Sub(m, huge) h = Relu(d)"])
def test_faint_mixing_of_samples_is_refused_from_onnx(batch, hidden, tmp_path):
    model = make_model(
        f"m = ReduceMean(x, first) {hidden} y = Add(x, h)", (batch, 4), first=[0], tiny=1e-20, huge=1e20
    )
    with pytest.raises(UnsupportedModel, match="'ReduceMean_1': it mixes the samples"):
        load(model, tmp_path)


class Leaking(nn.Module):
    """Takes one sample at a time, and remembers a trace of the one before."""

    last = 0.0

    def forward(self, x):
        y = x.view(1, 4) + 1e-20 * self.last
        if not torch.compiler.is_exporting():
            self.last = x
        return y


def clamped_through_an_einsum(x):
    """The export takes the Einstein sum for a copy, but it is a view."""
    y = x * 1
    view = torch.einsum("ab->ab", y)
    y.clamp_(-1e4, 1e4)
    return view


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Apply(lambda x: x + (x.flip(0) - 1e20).relu()), "rest of its batch"),
        (Leaking(), "earlier runs"),
        (Apply(lambda x: -x if torch.compiler.is_exporting() else -x.clamp(max=100)), "on large inputs"),
        (Apply(lambda x: -x if len(x) < 3 else -x.clamp(max=100)), "on large inputs"),
        (Apply(clamped_through_an_einsum), "on large inputs"),
    ],
)
def test_what_the_export_does_not_show_is_refused(module, cause):
    with pytest.raises(InputError, match=cause):
        certgsvd.trace(module.eval(), torch.zeros(1, 4))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: F.interpolate(x, scale_factor=2.05), "memory layout"),
        (lambda x: F.pad(x, (2, -3, 0, 0, 0, 0), mode="circular"), "leaves unset"),
    ],
)
def test_an_op_that_torch_does_not_pin_down_is_refused(function, cause):
    with pytest.raises(UnsupportedModel, match=cause):
        certgsvd.trace(Apply(function), torch.zeros(1, 4, 2, 2, 4))


def test_a_float64_buffer_does_not_change_a_default_eps():
    module, x = nn.RMSNorm(4), 1e-5 * torch.randn(3, 4)
    module.register_buffer("statistics", torch.zeros(1, dtype=torch.float64))
    torch.testing.assert_close(certgsvd.trace(module.eval(), x)(x).float(), module(x))


def test_the_order_of_a_longer_einsum_is_an_assumption(tmp_path):
    model = make_model('y = Einsum<equation="bi,ij,jk->bk">(x, w, w)', ("N", 3), w=(3, 3))
    network = load(model, tmp_path)
    assert "from the left" in network.graph.assumptions[0]
    unstated = replace(network, graph=replace(network.graph, assumptions=()))
    real, float32 = (
        certgsvd.radius(unstated, torch.ones(1, 3), arithmetic=arithmetic, effort="fast").certificate()
        for arithmetic in ("real", "float32")
    )
    certgsvd.verify(real, network)
    with pytest.raises(certgsvd.InvalidCertificate, match="leaves out an assumption"):
        certgsvd.verify(float32, network)
