"""Activations, constants and normalisations: layers that keep their input's shape."""

import operator
from fractions import Fraction
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from tests.campaign import exact
from tests.campaign.draft import single

aten = torch.ops.aten

COPIES = {
    "clone": torch.clone,
    "alias": aten.alias,
    "contiguous": lambda x: x.mT.contiguous().mT.contiguous(),
    # The oracles' gradients have to pass.
    "detach": lambda x: x if x.requires_grad else x.detach(),
    "to": lambda x: x.to(x.dtype, copy=True),
    "type_as": lambda x: x.double().type_as(x),
    "copy": lambda x: torch.zeros_like(x).copy_(x),
}
DROPOUTS = {
    "dropout": partial(F.dropout, training=False),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, False)[0],
}
RELUS = {"relu": F.relu, "relu_": lambda x: x.clone().relu_(), "clamp_min": lambda x: x.clamp_min(0)}

# ONNX op, torch's function and the exact one.
CURVES = {
    "Relu": (RELUS, exact.relu),
    "Abs": (torch.abs, abs),
    "Neg": (torch.neg, operator.neg),
    "Identity": (COPIES, np.copy),
    "Dropout": (DROPOUTS, np.copy),
    "Tanh": (torch.tanh, exact.tanh),
    "Sigmoid": (torch.sigmoid, exact.sigmoid),
    "Softplus": (F.softplus, exact.softplus),
    "HardSwish": (F.hardswish, lambda x: x * exact.clamp(x + 3, 0, 6) * Fraction(1, 6)),
    "Mish": (F.mish, lambda x: x * exact.tanh(exact.softplus(x))),
    "Gelu": (F.gelu, lambda x: x * exact.gelu_gate(x)),
}
ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
SPELLINGS = {
    "Add": {"add": torch.add},
    "Sub": {"sub": torch.sub, "subtract": torch.subtract, "rsub": lambda a, b: torch.rsub(b, a)},
    "Mul": {"mul": torch.mul, "multiply": torch.multiply},
    "Div": {"div": torch.div, "divide": torch.divide, "true_divide": torch.true_divide},
}


def curve(d, x, op):
    in_torch, exactly = CURVES[op]
    return d.add(op, [x], torch=in_torch, onnx=lambda g, x: g(op, x), exact=exactly)


def leaky(d, x):
    alpha = single(d.pick(0.01, 0.2, -0.5, 1, 3, 0, 1e-20))
    return d.add(
        f"LeakyRelu({alpha:g})", [x],
        torch={"leaky_relu": lambda x: F.leaky_relu(x, alpha), "rrelu": lambda x: F.rrelu(x, alpha, alpha)},
        onnx=lambda g, x: g("LeakyRelu", x, alpha=alpha),
        exact=lambda x: np.where(x > 0, x, x * Fraction(alpha)),
    )  # fmt: skip


def prelu(d, x):
    slopes = d.weight((d.pick(1, d.shape(x)[0]), *[1] * (len(d.shape(x)) - 1)))
    return d.add(
        "PRelu", [x], slopes,
        torch=lambda x, w: F.prelu(x, w.flatten()),
        onnx=lambda g, x, w: g("PRelu", x, w),
        exact=lambda x, w: np.where(x > 0, x, x * w),
    )  # fmt: skip


def exponential(d, x):
    op, alpha, gamma = d.pick("Elu", "Selu", "Celu"), single(d.pick(1, 0.3, 2.5)), single(1.0507)
    a, attributes = Fraction(alpha), {"gamma": gamma} if op == "Selu" else {}
    in_torch, exactly = {
        "Elu": (lambda x: F.elu(x, alpha), lambda x: exact.elu(x, a)),
        "Selu": (lambda x: aten.elu(x, alpha, gamma), lambda x: exact.elu(x, a) * Fraction(gamma)),
        "Celu": (lambda x: F.celu(x, alpha), lambda x: exact.elu(x / a, 1) * a),
    }[op]
    write = lambda g, x: g(op, x, alpha=alpha, **attributes)  # noqa: E731
    return d.add(f"{op}({alpha:g})", [x], torch=in_torch, onnx=write, exact=exactly)


def silu(d, x):
    return d.add(
        "SiLU", [x],
        torch=F.silu, onnx=lambda g, x: g("Mul", x, g("Sigmoid", x)), exact=lambda x: x * exact.sigmoid(x),
    )  # fmt: skip


def swish(d, x):
    alpha = single(d.pick(1, 1.702, -0.5, 1e-6, 1e4))
    return d.add(
        f"Swish({alpha:g})", [x],
        torch=lambda x: x * torch.sigmoid(x * alpha),
        onnx=lambda g, x: g("Swish", x, alpha=alpha),
        exact=lambda x: x * exact.sigmoid(x * Fraction(alpha)),
    )  # fmt: skip


def gelu_tanh(d, x):
    return d.add(
        "Gelu(tanh)", [x],
        torch=partial(F.gelu, approximate="tanh"),
        onnx=lambda g, x: g("Gelu", x, approximate="tanh"),
        exact=lambda x: x * exact.gelu_tanh_gate(x),
    )  # fmt: skip


def log_sigmoid(d, x):
    return d.add(
        "LogSigmoid", [x],
        torch=F.logsigmoid,
        onnx=lambda g, x: g("Neg", g("Softplus", g("Neg", x))),
        exact=lambda x: -exact.softplus(-x),
    )  # fmt: skip


def hard_sigmoid(d, x):
    alpha, beta = single(d.pick(0.2, 1 / 6, -2)), single(d.pick(0.5, 0.1))
    return d.add(
        "HardSigmoid", [x],
        torch=lambda x: (x * alpha + beta).clamp(0, 1),
        onnx=lambda g, x: g("HardSigmoid", x, alpha=alpha, beta=beta),
        exact=lambda x: exact.clamp(x * Fraction(alpha) + Fraction(beta), 0, 1),
    )  # fmt: skip


def clip(d, x):
    low, high = (single(end * d.size(x)) for end in d.pick((0, 0.6), (-0.3, 0.3), (0.1, 0.1), (-0.4, 2)))
    return d.add(
        f"Clip({low:g}, {high:g})", [x],
        torch={
            "clamp": lambda x: x.clamp(low, high),
            "clip": lambda x: x.clip(low, high),
            "hardtanh": lambda x: F.hardtanh(x, low, high),
            "clamp_max": lambda x: x.clamp_min(low).clamp_max(high),
        },
        onnx=lambda g, x: g("Clip", x, low, high),
        exact=lambda x: exact.clamp(x, Fraction(low), Fraction(high)),
    )  # fmt: skip


def with_constant(d, x, op=None, constant=None):
    op, flipped = op or d.pick(*ARITHMETIC), False
    if constant is None:
        shape = tuple(d.pick(1, length) for length in d.shape(x))[d.between(0, len(d.shape(x))) :]
        flipped = op != "Div" and d.chance(0.5)
        if op == "Div":
            constant = np.array(d.rng.choice([-1, 1]) * d.rng.uniform(0.3, 3, shape) / d.gain(x), np.float32)
        else:
            constant = d.weight(shape, d.gain(x)) if op == "Mul" else d.offset(shape, d.size(x))
    order = slice(None, None, -1 if flipped else 1)

    def ordered(function):
        return lambda *pair: function(*pair[order])

    return d.add(
        f"{op}Constant", [x], constant,
        torch={name: ordered(function) for name, function in SPELLINGS[op].items()},
        onnx=lambda g, *pair: g(op, *pair[order]),
        exact=ordered(ARITHMETIC[op]),
    )  # fmt: skip


def normalized_input(d):
    """The step that `mean` and `std` stand for, and those options. They need not be float32 numbers."""
    statistics, channels = {}, d.shape(0)[0]
    given = d.pick(("mean", "std"), ("mean", "std"), ("mean",), ("std",))
    if "mean" in given:
        statistics["mean"] = d.rng.standard_normal(d.pick(1, channels)) * d.pick(0.5, 0.5, 100, 1e-30)
    if "std" in given:
        statistics["std"] = d.rng.uniform(0.2, 2, d.pick(1, channels)) * d.pick(1, 1, 255, 1e-12, 1e12)
    mean, std = statistics.get("mean", np.zeros(1)), statistics.get("std", np.ones(1))

    def apply(x, mean, std):
        mean, std = _by_channel(x, mean, std)
        return (x - mean) / std

    y = d.add(
        f"Normalized({mean}, {std})", [0],
        torch=lambda x: apply(x, x.new_tensor(mean), x.new_tensor(std)),
        onnx=lambda g, x: x,
        exact=lambda x: apply(x, exact.fractions(mean), exact.fractions(std)),
    )  # fmt: skip
    return y, {name: values.tolist() for name, values in statistics.items()}


def softmax(d, x, log=None):
    rank, log = len(d.shape(x)), d.chance(0.4) if log is None else log
    axis = d.between(1, rank) if d.opset >= 13 else rank
    op, written = "LogSoftmax" if log else "Softmax", d.pick(axis, axis - rank - 1)
    public, core = (F.log_softmax, aten._log_softmax) if log else (F.softmax, aten._softmax)
    return d.add(
        f"{op}({axis})", [x],
        torch={"public": lambda x: public(x, written), "core": lambda x: core(x, written, False)},
        onnx=lambda g, x: g(op, x, axis=written),
        exact=partial(exact.log_softmax if log else exact.softmax, axis=axis),
    )  # fmt: skip


def _eps(d):
    return single(d.pick(1e-5, 1e-5, 1e-12, 0.1, 4))


def _by_channel(x, *vectors):
    return [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def batch_norm(d, x):
    channels, eps, size = d.shape(x)[:1], _eps(d), min(d.size(x), 1e18)
    variance = abs(d.weight(channels, size**2))

    def exactly(x, *weights):
        scale, shift, mean, variance = _by_channel(x, *weights)
        return (x - mean) / exact.sqrt(variance + Fraction(eps)) * scale + shift

    return d.add(
        "BatchNorm", [x], d.weight(channels), d.offset(channels, 1), d.offset(channels, size), variance,
        torch=lambda x, scale, shift, mean, variance: F.batch_norm(x, mean, variance, scale, shift, eps=eps),
        onnx=lambda g, *operands: g("BatchNormalization", *operands, epsilon=eps),
        exact=exactly,
    )  # fmt: skip


def layer_norm(d, x):
    count, eps, centered = d.between(1, len(d.shape(x))), _eps(d), d.opset < 23 or d.chance(0.5)
    shape, axes = d.shape(x)[-count:], tuple(range(-count, 0))
    op, function = ("LayerNormalization", F.layer_norm) if centered else ("RMSNormalization", F.rms_norm)
    in_torch = {"public": lambda x, *weights: function(x, shape, *weights, eps=eps)}
    if centered:
        in_torch["core"] = lambda x, scale, shift=None: torch.native_layer_norm(x, shape, scale, shift, eps)[
            0
        ]
    return d.add(
        f"{op}({count}, {eps:g})", [x], d.weight(shape), *[d.offset(shape, 1)][: centered and d.chance(0.7)],
        torch=in_torch,
        onnx=lambda g, *operands: g(op, *operands, axis=-count, epsilon=eps),
        exact=lambda x, scale, shift=0: exact.normalized(x, axes, eps, centered) * scale + shift,
    )  # fmt: skip


def group_norm(d, x):
    (channels, *space), eps = d.shape(x), _eps(d)
    groups = d.pick(channels, 1, 2 - channels % 2) if d.opset >= 21 else channels
    if np.prod(space) < 2:
        return None

    sizes = channels, int(np.prod(space)), groups
    in_torch = {
        "group_norm": lambda x, *weights: F.group_norm(x, groups, *weights, eps),
        "core": lambda x, *weights: torch.native_group_norm(x.contiguous(), *weights, len(x), *sizes, eps)[0],
    }
    if groups == channels:
        in_torch["instance_norm"] = lambda x, *weights: F.instance_norm(x, None, None, *weights, eps=eps)

    def write(g, *operands):
        if groups == channels:
            return g("InstanceNormalization", *operands, epsilon=eps)
        return g("GroupNormalization", *operands, num_groups=groups, epsilon=eps)

    def exactly(x, *weights):
        scale, shift = _by_channel(x, *weights)
        return exact.normalized(x.reshape(groups, -1), 1, eps).reshape(x.shape) * scale + shift

    return d.add(
        f"GroupNorm({groups}, {eps:g})", [x], d.weight((channels,)), d.offset((channels,), 1),
        torch=in_torch, onnx=write, exact=exactly,
    )  # fmt: skip


relu = partial(curve, op="Relu")
ACTIVATIONS = (
    *[relu] * 5, *(partial(curve, op=op) for op in CURVES), leaky, prelu, exponential, exponential, silu,
    swish, swish, gelu_tanh, log_sigmoid, hard_sigmoid, clip, clip, partial(curve, op="Identity"),
)  # fmt: skip
NORMS = (with_constant, with_constant, batch_norm, batch_norm, layer_norm, layer_norm, group_norm, softmax)
