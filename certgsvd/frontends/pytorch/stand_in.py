"""Hides each layer that has a user's rule from the exporter, behind one op."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from certgsvd.core.errors import UnsupportedModel
from certgsvd.frontends import custom
from certgsvd.frontends.builder import Value
from certgsvd.frontends.pytorch.ports import inner_path
from certgsvd.frontends.pytorch.rule import Call, Rule

# An op's arguments are numbers and tensors, so it names its layer by id.
_LAYERS: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


@torch.library.custom_op("certgsvd::rule", mutates_args=())
def _stand_in(input: Tensor, layer: int, shape: Sequence[int]) -> Tensor:
    return _LAYERS[layer].forward(input.clone()).clone(memory_format=torch.contiguous_format)


_stand_in.register_fake(lambda input, layer, shape: input.new_empty(shape))


@contextlib.contextmanager
def standing_in(module: nn.Module, x: Tensor) -> Iterator[None]:
    """Meanwhile, an export of the module on x holds one op for each call of a layer with a rule."""
    paths = {layer: inner_path(path) for path, layer in module.named_modules() if custom.rule_of(layer)}
    shapes: dict[tuple[nn.Module, torch.Size], torch.Size] = {}

    def measured(layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        inputs, y = [*args, *kwargs.values()], forward(*args, **kwargs)
        if len(inputs) != 1 or not all(isinstance(t, Tensor) and t.is_floating_point() for t in (*inputs, y)):
            raise UnsupportedModel(
                paths[layer] or type(layer).__name__,
                "a layer with a rule must take one floating-point tensor and return one; wrap it so",
            )
        shapes[layer, inputs[0].shape] = y.shape
        return y

    def hidden(layer: nn.Module, forward: Callable[..., Any], *args: Tensor, **kwargs: Tensor) -> Tensor:
        (operand,) = (*args, *kwargs.values())
        return _stand_in(operand, id(layer), shapes[layer, operand.shape])

    if paths:
        _LAYERS.update({id(layer): layer for layer in paths})
        with _forwarding(list(paths), measured):
            module(x.clone())
    with _forwarding(list(paths), hidden):
        yield


@contextlib.contextmanager
def _forwarding(layers: Sequence[nn.Module], replacement: Callable[..., Tensor]) -> Iterator[None]:
    """Only `forward` is replaced: a layer's hooks stay around it, and are exported as usual."""
    own = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = _as_function(partial(replacement, layer, layer.forward))
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del vars(layer)["forward"]
            if forward is not None:
                vars(layer)["forward"] = forward


def _as_function(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The exporter reads the code object of the model's forward."""
    return lambda *args, **kwargs: call(*args, **kwargs)


def _lower(call: Call, input: Value, layer: int, shape: Sequence[int]) -> Value:
    builder, module = call.builder, _LAYERS[layer]
    builder.layer = builder.layer.removesuffix("rule").removesuffix(".") or type(module).__name__
    return custom.lower(builder, module, input, tuple(shape), call.dtype)


RULES: dict[Any, Rule] = {torch.ops.certgsvd.rule.default: Rule(_lower)}
