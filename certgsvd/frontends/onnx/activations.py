"""Lowerings of the functions of one entry."""

import math

from certgsvd.frontends import layers
from certgsvd.frontends.builder import Value
from certgsvd.frontends.gates import stretched
from certgsvd.frontends.onnx.call import Call

GELU_KINDS = {"none": "gelu", "tanh": "gelu_tanh"}


def plain(call: Call, kind: str) -> Value:
    return call.builder.activation(call.x, kind)


def with_alpha(call: Call, kind: str) -> Value:
    return call.builder.activation(call.x, kind, call.attribute("alpha"))


def prelu(call: Call) -> Value:
    return call.builder.activation(call.x, "leaky_relu", call.weight(1))


def absolute(call: Call) -> Value:
    return call.builder.activation(call.x, "leaky_relu", -1.0)


def selu(call: Call) -> Value:
    return call.builder.affine(with_alpha(call, "elu"), scale=call.attribute("gamma"))


def celu(call: Call) -> Value:
    return layers.celu(call.builder, call.x, call.attribute("alpha"))


def gelu(call: Call) -> Value:
    return plain(call, GELU_KINDS[call.choice("approximate", list(GELU_KINDS))])


def swish(call: Call) -> Value:
    return stretched(call.builder, call.x, "silu", call.attribute("alpha"))


def hard_sigmoid(call: Call) -> Value:
    line = call.builder.affine(call.x, scale=call.attribute("alpha"), shift=call.attribute("beta"))
    return call.builder.activation(line, "clamp", 0.0, 1.0)


def clip(call: Call) -> Value:
    floor, ceiling = call.setting("min", 1, -math.inf), call.setting("max", 2, math.inf)
    return call.builder.activation(call.x, "clamp", floor, ceiling)
