"""Lowerings of normalisation layers and of dropout: the ops whose function depends on the mode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certgsvd.frontends import layers
from certgsvd.frontends.builder import Value
from certgsvd.frontends.pytorch.rule import Call, Rule, aten, refusal

BATCH_STATISTICS = (
    "this BatchNorm uses the statistics of the batch, which mixes its samples; "
    "call .eval() on the model, and keep track_running_stats=True"
)
RANDOM = "it is random, as dropout is in training mode; call .eval() on the model, or remove the randomness"


def _batch_norm(
    call: Call,
    input: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    training: bool = False,
    cudnn_enabled: bool = False,
) -> Value:
    if training or running_mean is None or running_var is None:
        call.builder.refuse(BATCH_STATISTICS)
    return layers.batch_norm(call.builder, input, running_mean, running_var, weight, bias, eps)


def _instance_norm(
    call: Call,
    input: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if use_input_stats:
        return layers.group_norm(call.builder, input, input.shape[1], weight, bias, eps)
    return _batch_norm(call, input, weight, bias, running_mean, running_var, momentum, eps)


def _layer_norm(
    call: Call,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    cudnn_enable: bool = False,
) -> Value:
    return layers.layer_norm(call.builder, input, -len(normalized_shape), weight, bias, eps)


def _rms_norm(
    call: Call, input: Value, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Value:
    if eps is None:
        eps = torch.finfo(torch.promote_types(call.dtype, torch.float32)).eps
    return layers.layer_norm(call.builder, input, -len(normalized_shape), weight, None, eps, centered=False)


def _group_norm(
    call: Call,
    input: Value,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    return layers.group_norm(call.builder, input, num_groups, weight, bias, eps)


def _native_group_norm(
    call: Call,
    input: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> list[Value]:
    return [layers.group_norm(call.builder, input, group, weight, bias, eps)]


def _native_dropout(call: Call, input: Value, p: float, train: bool | None) -> list[Value]:
    if train is not False and p != 0:
        call.builder.refuse(RANDOM)
    return [input]


def _first_of_several(lower: Callable[..., Value], call: Call, **arguments: Any) -> list[Value]:
    return [lower(call, **arguments)]


RULES: dict[Any, Rule] = {
    aten._native_batch_norm_legit_no_training.default: Rule(partial(_first_of_several, _batch_norm)),
    aten._native_batch_norm_legit_functional.default: refusal(BATCH_STATISTICS),
    aten._native_batch_norm_legit.no_stats: refusal(BATCH_STATISTICS),
    aten.instance_norm.default: Rule(_instance_norm),
    aten.layer_norm.default: Rule(_layer_norm),
    aten.native_layer_norm.default: Rule(partial(_first_of_several, _layer_norm)),
    aten.rms_norm.default: Rule(_rms_norm),
    aten.group_norm.default: Rule(_group_norm),
    aten.native_group_norm.default: Rule(_native_group_norm),
    # Functionalisation removes every dropout that is switched off.
    aten.native_dropout.default: Rule(_native_dropout),
}
