"""Each lowering against onnxruntime, and what the lowerings keep exact."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from certgsvd.core.graph import ops
from tests.frontends.onnx_models import assert_matches_onnxruntime, load, make_model

ROW, SEQUENCE, IMAGE, VOLUME = ("N", 6), ("N", 4, 6), ("N", 4, 7, 6), ("N", 2, 4, 5, 4)


def case(body, shape=IMAGE, opset=21, **constants):
    return pytest.param(body, shape, opset, constants, id=f"{opset}: {body}")


MATRICES = [
    case("y = Gemm<alpha=0.3, beta=-1.7, transB=1>(x, w, b)", ROW, w=(5, 6), b=(5,)),
    case("y = Gemm(x, w, b)", ROW, 8, w=(6, 5), b=(1,)),
    case("y = Gemm<beta=0.0>(x, w, b)", ROW, w=(6, 5), b=(1, 5)),
    case("y = Gemm<beta=2.0>(x, w, x)", ROW, w=(6, 6)),
    case("y = Gemm<transA=1, transB=1>(w, x, b)", (1, 6), w=(6, 5), b=(5, 1)),
    case("y = Gemm<transA=1>(x, w, b)", (1, 6), w=(1, 5), b=(6, 5)),
    case("y = MatMul(x, w)", SEQUENCE, w=(6, 3)),
    case("y = MatMul(w, x)", SEQUENCE, w=(3, 4)),
    case("y = MatMul(x, w)", SEQUENCE, w=(6,)),
    case("y = MatMul(w, x)", SEQUENCE, w=(4,)),
    case("y = MatMul(x, w)", (1, 6), w=(1, 1, 6, 3)),
    case("p = MatMul(w, x) y = Add(b, p)", SEQUENCE, w=(3, 4), b=(3, 1)),
    case("p = MatMul(w, x) y = Add(p, b)", SEQUENCE, w=(6, 4), b=(6,)),
    case("p = MatMul(x, w) q = Add(p, b) y = Sub(q, p)", ROW, w=(6, 3), b=(3,)),
]
WINDOWS = [
    case("y = Conv<strides=[2], pads=[2, 0]>(x, w, b)", SEQUENCE, w=(3, 4, 3), b=(3,)),
    case("y = Conv<group=2, dilations=[2, 1], pads=[0, 1, 3, 2]>(x, w)", w=(6, 2, 3, 2)),
    case('y = Conv<auto_pad="SAME_UPPER", strides=[2, 1]>(x, w)', w=(3, 4, 2, 4)),
    case('y = Conv<auto_pad="SAME_LOWER", strides=[2, 3]>(x, w)', w=(3, 4, 2, 4)),
    case('y = Conv<auto_pad="VALID">(x, w)', VOLUME, w=(3, 2, 2, 3, 1)),
    case("y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 2], group=2>(x, w, b)",
         w=(4, 3, 3, 2), b=(6,)),
    case('y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)', w=(4, 2, 3, 5)),
    case('y = ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 2]>(x, w)', w=(4, 2, 3, 5)),
    case("y = ConvTranspose<output_shape=[14, 11], strides=[2, 2]>(x, w)", w=(4, 2, 3, 3)),
    case("y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)"),
    case("y = MaxPool<kernel_shape=[2, 3], strides=[2, 2], dilations=[2, 1], ceil_mode=1>(x)"),
    case('y, unused = MaxPool<kernel_shape=[2], auto_pad="SAME_LOWER">(x)', SEQUENCE),
    case("y = AveragePool<kernel_shape=[3, 2], pads=[1, 0, 2, 1]>(x)", opset=8),
    case("y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], count_include_pad=1>(x)"),
    case("y = AveragePool<kernel_shape=[2, 2, 2], dilations=[2, 1, 2]>(x)", VOLUME),
    case("y = GlobalAveragePool(x)", VOLUME),
    case("y = GlobalMaxPool(x)"),
    *(case(f'p = Pad<mode="{mode}">(x, pads) y = Conv(p, w)', pads=[0, 0, 2, 1, 0, 0, 0, 1], w=(2, 4, 3, 3))
      for mode in ("constant", "reflect", "edge", "wrap")),
]  # fmt: skip
NORMS = [
    case("y = BatchNormalization<epsilon=1e-3>(x, w, b, m, v)", SEQUENCE, opset,
         w=(4,), b=(4,), m=(4,), v=[1e-9, 0.5, 1.0, 9.0])
    for opset in (8, 15)
] + [
    case("y = LayerNormalization<axis=2>(x, w, b)", w=(7, 6), b=(6,)),
    case("y = RMSNormalization(x, w)", SEQUENCE, 23, w=(6,)),
    case("y = GroupNormalization<num_groups=2>(x, w, b)", w=(4,), b=(4,)),
    case("y = InstanceNormalization(x, w, b)", w=(4,), b=(4,)),
    *(case(f"y = {op}{axis}(x)", opset=opset)
      for op in ("Softmax", "LogSoftmax") for axis in ("", "<axis=2>") for opset in (11, 13)),
]  # fmt: skip
ACTIVATIONS = [
    *(case(f"y = {op}(x)") for op in (
        "Relu", "Tanh", "Sigmoid", "Softplus", "Mish", "HardSwish", "LeakyRelu", "Elu", "Selu", "Abs", "Neg",
        "Gelu", 'Gelu<approximate="tanh">', "Celu<alpha=0.4>", "HardSigmoid", "LeakyRelu<alpha=3.0>", "Clip",
    )),
    case("y = PRelu(x, slope)", slope=(4, 1, 1)),
    case("y = Clip<min=-1.0>(x)", opset=9),
    case('y = Clip(x, "", top)', top=0.5),
    case("y = Min(a, x, b)", a=(6,), b=(7, 1)),
    case("y = Max(x, a)", a=(6,)),
]  # fmt: skip
GATES = {
    "g = Sigmoid(x) y = Mul(x, g)": "silu",
    "u = Mul(k, x) g = Sigmoid(u) y = Mul(g, x)": "silu",
    "u = Mul(k, x) g = Sigmoid(u) y = Mul(u, g)": "silu",
    "g = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, g)": "hardswish",
    "g = HardSigmoid(x) y = Mul(g, x)": "hardswish",
    "s = Softplus(x) g = Tanh(s) y = Mul(x, g)": "mish",
    "u = Div(x, k) e = Erf(u) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)": "gelu",
    "u = Mul(x, k) e = Erf(u) g = Add(one, e) h = Mul(x, half) y = Mul(h, g)": "gelu",
    "u = Div(x, k) e = Erf(u) g = Add(e, one) h = Mul(half, g) y = Mul(x, h)": "gelu",
}
ARITHMETIC = [
    case("y = Add(x, x)"),
    case("y = Sub(c, x)", c=(7, 1)),
    case("a = Sub(x, c) b = Mul(c, a) y = Div(b, d)", c=(4, 1, 1), d=-0.3),
    case("y = Add(x, c)", ("N", 1, 6), c=(5, 1)),
    case("r = Relu(x) y = Mean(c, x, r, d)", c=(6,), d=(7, 6)),
    case("m = ReduceMean<axes=[2, -1]>(x) y = Sub(x, m)", opset=13),
    case("y = ReduceSum<keepdims=0>(x, axes)", axes=[1, 3]),
    case("y = ReduceSum<noop_with_empty_axes=1>(x)"),
    case("y = ReduceMean<keepdims=0>(x)", (1, 4, 6)),
]
MOVES = [
    case("y = Concat<axis=-1>(x, x)"),
    case("y = Concat<axis=1>(c, x)", (1, 4, 6), c=(1, 1, 6)),
    case("a, b = Split<axis=2, num_outputs=2>(x) y = Concat<axis=2>(b, a)"),
    case("a, y = Split<axis=1, split=[1, 3]>(x)", opset=11),
    case("y = Slice<starts=[1, -4], ends=[99, -1], axes=[1, 3]>(x)", opset=9),
    case("y = Slice(x, a, b, axes, steps)", a=[-1, -99], b=[-(2**63), -99], axes=[2, 3], steps=[-2, -1]),
    case("y = Gather<axis=2>(x, i)", i=[[0, -1], [3, 3]]),
    case("y = Gather<axis=1>(x, i)", i=2),
    case("y = Reshape(x, s)", s=[0, -1, 0]),
    case("y = Reshape(x, s)", (1, 4, 6), s=[1, 24]),
    case("y = Flatten<axis=-1>(x)"),
    case("u = Unsqueeze<axes=[1, -1]>(x) y = Squeeze<axes=[1]>(u)", opset=11),
    case("y = Transpose<perm=[0, 3, 1, 2]>(x)"),
    case("y = Expand(x, s)", ("N", 1, 6), s=[1, 3, 1]),
    case("y = Tile(x, r)", r=[1, 2, 1, 3]),
    case('y = DepthToSpace<blocksize=2, mode="CRD">(x)', ("N", 8, 2, 3)),
    case("y = DepthToSpace<blocksize=2>(x)", ("N", 8, 2, 3), 9),
    case("y = SpaceToDepth<blocksize=2>(x)", ("N", 3, 4, 6)),
    case("y = Pad<pads=[0, 1, 0, 3, 0, 0, 2, 0], value=1.5>(x)", opset=9),
    case("y = Pad(x, pads, fill, axes)", pads=[-1, 2, 3, -2], fill=-2.0, axes=[-1, 2]),
    case("a = Dropout<ratio=0.3>(x) b = Cast<to=1>(a) y = Identity(b)", opset=10),
    case("y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)", opset=8),
    case('y = Upsample<mode="linear">(x, s)', opset=9, s=[1.0, 1.0, 2.0, 1.5]),
    case("y = Resize(x, s)", opset=10, s=[1.0, 1.0, 2.0, 1.5]),
    case('y = Resize(x, "", s)', s=[1.0, 1.0, 2.0, 0.5]),
    *(case(f'y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, "", "", s)', (1, 2, 7, 6),
           s=[1, 2, 10, 4])
      for mode in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")),
    case("s = Shape(x) n = Gather(s, zero) u = Unsqueeze(n, axes)"
         " t = Concat<axis=0>(u, rest) y = Reshape(x, t)",
         zero=0, axes=[0], rest=[-1]),
    case("s = Shape<start=-1>(x) h = Div(s, two) y = Slice(x, h, s, axes)", two=[2], axes=[3]),
    case("c = Constant<value_floats=[1.0, 2.0]>() r = Tile(c, three) y = Mul(x, r)", three=[3]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("body", "shape", "opset", "constants"), MATRICES + WINDOWS + NORMS + ACTIVATIONS + ARITHMETIC + MOVES
)
def test_op_matches_onnxruntime(body, shape, opset, constants, tmp_path):
    model = make_model(body, shape, opset, **constants)
    network = load(model, tmp_path)
    assert_matches_onnxruntime(network, model)
    assert not network.graph.assumptions


@pytest.mark.parametrize(("body", "kind"), GATES.items())
def test_gated_product_is_one_activation(body, kind, tmp_path):
    model = make_model(body, IMAGE, k=1.4142135, one=1.0, half=0.5)
    network = load(model, tmp_path)
    assert_matches_onnxruntime(network, model)
    assert [node.op.kind for node in network.graph.nodes if not node.is_linear and node.index] == [kind]


def test_gated_products_keep_the_rounded_constants_of_the_file(tmp_path):
    x, k = 3 * torch.randn(9, 6, dtype=torch.float64), float(np.float32(1 / 6))
    for body, gate in (
        (f"g = HardSigmoid<alpha={k}>(x)", (k * x + 0.5).clamp(0, 1)),
        ("u = Mul(x, k) e = Erf(u) g = Add(e, one)", 1 + torch.erf(k * x)),
    ):
        network = load(make_model(f"{body} y = Mul(x, g)", ROW, k=k, one=1.0), tmp_path)
        torch.testing.assert_close(network(x), x * gate, rtol=0, atol=1e-14)


def test_matmul_and_add_are_one_dense_layer(tmp_path):
    network = load(make_model("p = MatMul(x, w) y = Add(p, b)", ROW, w=(6, 2), b=[1.0, 2.0]), tmp_path)
    assert (network.graph.output.name, network.graph.output.op.bias.tolist()) == ("MatMul_1", [1.0, 2.0])
    assert sum(isinstance(node.op, ops.Dense | ops.Affine) for node in network.graph.nodes) == 1


def test_gemm_does_not_round_alpha_into_its_weight(tmp_path):
    network = load(make_model("y = Gemm<alpha=0.3>(x, w)", ("N", 1), w=[[0.7]]), tmp_path)
    exact = Fraction(float(np.float32(0.3))) * Fraction(float(np.float32(0.7)))
    assert Fraction(network(torch.ones(1, 1)).item()) == exact


def test_folding_that_rounds_is_recorded(tmp_path):
    model = make_model("r = Sqrt(c) y = Div(x, r)", ROW, c=2.0)
    network = load(model, tmp_path)
    assert_matches_onnxruntime(network, model)
    assert "rounded" in network.graph.assumptions[0]


def test_the_reading_of_an_overhanging_average_is_recorded(tmp_path):
    body = "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)"
    model = make_model(body, IMAGE)
    network = load(model, tmp_path)
    assert_matches_onnxruntime(network, model)
    assert "ceil_mode" in network.graph.assumptions[0]
