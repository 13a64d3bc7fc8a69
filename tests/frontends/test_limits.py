"""A small model that asks for too much is refused before it gets it, and a deep one loads."""

import pytest
import torch
from torch import nn

import certgsvd
from certgsvd.core.errors import UnsupportedModel
from certgsvd.frontends import limits
from certgsvd.frontends.builder import Builder
from certgsvd.frontends.onnx import folding
from tests.frontends.onnx_models import load, make_model
from tests.frontends.test_pytorch_modern import Using
from tests.frontends.test_pytorch_trace import Apply

HUGE, JUST_UNDER = 2**29, 2**26 - 1


@pytest.fixture
def nothing_lowered(monkeypatch):
    def fail(*_, **__):
        pytest.fail("the refusal came after work that allocates")

    for name in ("rearrange", "affine", "dense", "convolution"):
        monkeypatch.setattr(Builder, name, fail)
    monkeypatch.setattr(folding, "fold", fail)


def chain(op, count):
    return " ".join(f"h{i + 1} = {op.format(f'h{i}')}" for i in range(count)) + f" y = Relu(h{count})"


MANY = [f"c{i}" for i in range(20)]
TOO_LARGE = {
    "ConstantOfShape": ("c = ConstantOfShape(s) y = Add(x, c)", {"s": [HUGE, 1]}),
    "Expand": ("y = Expand(x, s)", {"s": [HUGE, 1]}),
    "Tile": ("y = Tile(x, s)", {"s": [1, HUGE]}),
    "Pad": ("y = Pad(x, s)", {"s": [0, 0, 0, HUGE]}),
    "Range": ("c = Range(a, b, a) y = Add(x, c)", {"a": 1.0, "b": 1e9}),
    "broadcast": ("c = Add(a, b) y = Add(x, c)", {"a": (2**15, 1), "b": (1, 2**15)}),
    "many tensors": ("h0 = Expand(x, s) " + chain("Transpose({})", 20), {"s": [JUST_UNDER, 4]}),
    "many constants": (
        " ".join(f"{name} = ConstantOfShape(s)" for name in MANY) + f" y = Sum(x, {', '.join(MANY)})",
        {"s": [JUST_UNDER, 4]},
    ),
    "one weight many times": (
        "h0 = MatMul(x, v) " + chain("MatMul({}, w)", 4097),
        {"v": (4, 1024), "w": (1024, 1024)},
    ),
}


@pytest.mark.parametrize(("body", "constants"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_onnx_shapes_are_checked_first(body, constants, nothing_lowered, tmp_path):
    with pytest.raises(UnsupportedModel, match="past the limit"):
        load(make_model(body, ("N", 4), **constants), tmp_path)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("n = Shape(x) s = Mul(n, more) y = Expand(x, s)", "past the limit"),
        ("n = Shape(x) s = Mul(n, more) c = ConstantOfShape(s) y = Add(x, c)", "past the limit"),
        ('y = Resize(x, "", scales)', "past the limit"),
        ("y = MaxPool<kernel_shape=[1000000000], pads=[999999999, 0]>(x)", "past the limit"),
        ("y, z = Split<axis=2, num_outputs=2000000000>(x)", "num_outputs"),
    ],
)
def test_what_shape_inference_misses_is_refused_too(body, cause, tmp_path):
    with pytest.raises(UnsupportedModel, match=cause):
        load(make_model(body, ("N", 1, 4), more=[HUGE, 1, 1], scales=[1.0, 1.0, 1e6]), tmp_path)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (Apply(lambda x: x.repeat(1, HUGE)), (4,)),
        (Apply(lambda x: x + torch.ones(HUGE, 4).sum(0)), (4,)),
        (nn.Sequential(nn.Conv1d(1, 4000, 1), *[nn.ReLU()] * 20), (1, 2**16)),
        (nn.Conv2d(1, 512, 1), (1, 1024, 1024)),
        (Using(nn.LSTM(1, 1, batch_first=True), lambda layer, x: layer(x)[0]), (10**5, 1)),
    ],
)
def test_torch_shapes_are_checked_first(module, shape, nothing_lowered):
    with pytest.raises(UnsupportedModel, match="past the limit"):
        certgsvd.trace(module.eval(), torch.empty(1, *shape, device="meta"))


@pytest.mark.parametrize(("limit", "width"), [("MAX_TOTAL_SIZE", 1), ("MAX_NODES", 1), ("MAX_TOTAL_SIZE", 8)])
def test_the_builder_keeps_its_own_count(limit, width, monkeypatch):
    """With a width of 8 it is the weights that pass the limit."""
    monkeypatch.setattr(limits, limit, 100)
    builder = Builder((width,))
    with pytest.raises(UnsupportedModel, match="weights are past" if width > 1 else "past the limit of 100"):
        for _ in range(100):
            builder.dense(builder.input, torch.ones(width, width))


def test_a_constant_may_be_as_large_as_what_it_comes_from():
    size = 2 * limits.MAX_TENSOR_SIZE
    limits.Budget().fold("transpose", (size,), size)
    with pytest.raises(UnsupportedModel, match="past the limit"):
        limits.Budget().fold("tile", (size,), size - 1)


def test_an_onnx_chain_deeper_than_the_recursion_limit(tmp_path):
    network = load(make_model("h0 = Neg(x) " + chain("Neg({})", 1999), ("N", 1)), tmp_path)
    assert network(torch.ones(1, 1)).item() == 1
