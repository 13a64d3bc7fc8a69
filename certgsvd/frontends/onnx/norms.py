"""Lowerings of the normalization layers and of softmax."""

import math

from onnx import TensorProto

from certgsvd.frontends import layers, masks
from certgsvd.frontends.builder import Value
from certgsvd.frontends.onnx.call import Call


def batch_norm(call: Call) -> Value:
    # Before opset 14, outputs for the statistics, even unnamed ones, are what selects training mode.
    if call.attribute("training_mode") or len(call.node.output) > 1:
        call.refuse("it normalizes with the statistics of the batch; export the model in eval mode")
    call.choice("spatial", [1], default=1)
    call.without_effect("momentum")
    weight, bias, mean, var = map(call.weight, range(1, 5))
    return layers.batch_norm(call.builder, call.x, mean, var, weight, bias, call.attribute("epsilon"))


def layer_norm(call: Call, centered: bool) -> Value:
    weight, bias = call.weight(1), call.optional_weight(2) if centered else None
    return layers.layer_norm(call.builder, call.x, call.attribute("axis"), weight, bias, _eps(call), centered)


def group_norm(call: Call) -> Value:
    groups = call.attribute("num_groups")
    weight, bias = call.weight(1), call.weight(2)
    return layers.group_norm(call.builder, call.x, groups, weight, bias, _eps(call))


def instance_norm(call: Call) -> Value:
    return layers.group_norm(
        call.builder, call.x, call.x.shape[1], call.weight(1), call.weight(2), _eps(call)
    )


def softmax(call: Call, log: bool) -> Value:
    builder, x = call.builder, call.x
    axis = builder.axis(x, call.attribute("axis"))
    if call.version >= 13 or axis == len(x.shape) - 1:
        return masks.softmax(builder, x, axis, log)
    # Until then, it spans every axis from this one on.
    rows = builder.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return builder.reshape(builder.softmax(rows, axis, log), x.shape)


def _eps(call: Call) -> float:
    call.choice("stash_type", [TensorProto.FLOAT, TensorProto.DOUBLE], default=TensorProto.FLOAT)
    return call.attribute("epsilon")
