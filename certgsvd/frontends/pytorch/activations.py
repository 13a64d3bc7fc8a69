"""Lowerings of activations and softmax."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.frontends import layers, pending
from certgsvd.frontends.builder import Constant, Value
from certgsvd.frontends.pytorch.normalization import RANDOM
from certgsvd.frontends.pytorch.rule import Call, Rule, aten, refusal

SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946
# Below the first, the jump at the threshold is large. Past the second, exp overflows in float32 before it.
LEAST_SOFTPLUS_THRESHOLD, MOST_SOFTPLUS_THRESHOLD = 20, 88


def _plain(kind: str, *parameters: float) -> Rule:
    return Rule(lambda call, input: call.builder.activation(input, kind, *parameters))


def _leaky_relu(call: Call, input: Value, negative_slope: float) -> Value:
    return call.builder.activation(input, "leaky_relu", negative_slope)


def _rrelu(call: Call, input: Value, lower: float, upper: float, training: bool, generator: None) -> Value:
    if training:
        call.builder.refuse(RANDOM)
    return _leaky_relu(call, input, (lower + upper) / 2)


def _prelu(call: Call, input: Value, weight: Tensor) -> Value:
    slope = (
        weight.reshape(()) if weight.numel() == 1 else layers.per_channel(call.builder, input, weight, 0.0)
    )
    return call.builder.activation(input, "leaky_relu", slope)


def _clamp(call: Call, input: Value, min: Constant | None = None, max: Constant | None = None) -> Value:
    limits = -math.inf if min is None else min, math.inf if max is None else max
    return call.builder.activation(input, "clamp", *limits)


def _elu(call: Call, input: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        call.builder.refuse("an ELU with an input_scale is not supported; use nn.CELU")
    x = call.builder.activation(input, "elu", alpha)
    return x if scale == 1 else call.builder.affine(x, scale=scale)


def _gelu(call: Call, input: Value, approximate: str) -> Value:
    return call.builder.activation(input, {"none": "gelu", "tanh": "gelu_tanh"}[approximate])


def _hardsigmoid(call: Call, input: Value) -> Value:
    x = call.builder.activation(call.builder.affine(input, shift=3.0), "clamp", 0.0, 6.0)
    return call.builder.affine(x, divisor=6.0)


def _smooth_softplus(call: Call, x: Value, beta: float) -> Value:
    builder = call.builder
    if beta == 1:
        return builder.activation(x, "softplus")
    return builder.affine(builder.activation(builder.affine(x, scale=beta), "softplus"), divisor=beta)


def _softplus(call: Call, input: Value, beta: float, threshold: float) -> Value:
    if not threshold >= LEAST_SOFTPLUS_THRESHOLD:
        call.builder.refuse(
            f"torch's softplus jumps at its threshold of {threshold}, so it has no Lipschitz bound; "
            f"use a threshold of {LEAST_SOFTPLUS_THRESHOLD} or more"
        )
    if threshold > MOST_SOFTPLUS_THRESHOLD:
        call.builder.refuse(
            f"with a threshold of {threshold}, torch's softplus overflows in float32; "
            f"use a threshold from {LEAST_SOFTPLUS_THRESHOLD} to {MOST_SOFTPLUS_THRESHOLD}"
        )
    call.builder.assume(
        "Softplus is taken as the smooth function log(1 + exp(βx))/β. Past its threshold torch returns x, "
        "which differs by less than 2.1e-9/|β|."
    )
    return _smooth_softplus(call, input, beta)


def _softmax(
    log: bool,
    call: Call,
    input: Value,
    dim: int,
    dtype: torch.dtype | None = None,
    half_to_float: bool = False,
) -> Value:
    return call.builder.softmax(input, dim, log)


SOFTMAXES = (aten.softmax.int, aten._softmax.default)
JUMPS = (
    *(aten.sgn.default, aten.heaviside.default),
    *(aten.round.default, aten.round.decimals, aten.floor.default, aten.ceil.default, aten.trunc.default),
    *(aten.threshold.default, aten.hardshrink.default, aten.argmax.default, aten.argmin.default),
    *(aten.gt.Scalar, aten.ge.Scalar, aten.lt.Scalar, aten.le.Scalar, aten.eq.Scalar, aten.ne.Scalar),
    *(aten.gt.Tensor, aten.ge.Tensor, aten.lt.Tensor, aten.le.Tensor, aten.eq.Tensor, aten.ne.Tensor),
)

RULES: dict[Any, Rule] = {
    aten.relu.default: _plain("relu"),
    aten.relu6.default: _plain("clamp", 0.0, 6.0),
    aten.abs.default: _plain("leaky_relu", -1.0),
    aten.tanh.default: _plain("tanh"),
    aten.sigmoid.default: _plain("sigmoid"),
    aten.sin.default: _plain("sin"),
    aten.cos.default: _plain("cos"),
    aten.exp.default: _plain("exp"),
    aten.log.default: _plain("log"),
    aten.erf.default: _plain(pending.ERF),
    aten.sign.default: _plain(pending.SIGN),
    aten.silu.default: _plain("silu"),
    aten.mish.default: _plain("mish"),
    aten.hardswish.default: _plain("hardswish"),
    aten.leaky_relu.default: Rule(_leaky_relu),
    aten.rrelu.default: Rule(_rrelu),
    aten.prelu.default: Rule(_prelu),
    aten.hardtanh.default: Rule(lambda call, input, min_val, max_val: _clamp(call, input, min_val, max_val)),
    **dict.fromkeys(
        (
            *(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default, aten.clip.default),
            *(aten.clamp.Tensor, aten.clamp_min.Tensor, aten.clamp_max.Tensor, aten.clip.Tensor),
        ),
        Rule(_clamp),
    ),
    aten.elu.default: Rule(_elu),
    aten.selu.default: Rule(partial(_elu, alpha=SELU_ALPHA, scale=SELU_SCALE, input_scale=1)),
    aten.celu.default: Rule(lambda call, input, alpha: layers.celu(call.builder, input, alpha)),
    aten.gelu.default: Rule(_gelu),
    aten.hardsigmoid.default: Rule(_hardsigmoid),
    aten.softplus.default: Rule(_softplus),
    aten.log_sigmoid.default: Rule(lambda call, input: _smooth_softplus(call, input, -1.0)),
    **dict.fromkeys(SOFTMAXES, Rule(partial(_softmax, False))),
    **dict.fromkeys((aten.log_softmax.int, aten._log_softmax.default), Rule(partial(_softmax, True))),
    **{
        op: refusal(
            f"{op} jumps, so it has no Lipschitz bound; "
            "replace it with a continuous function, or end the model before it"
        )
        for op in JUMPS
    },
}
