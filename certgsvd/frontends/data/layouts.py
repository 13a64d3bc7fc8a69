"""Brings stored samples to the model's input shape, and moves the channel axis only when told to."""

import math
from collections.abc import Sequence

from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.graph.ops import Shape

FIRST, LAST = "channels-first", "channels-last"
_MOST_COLOURS = 4


def long_axes(shape: Sequence[int]) -> Shape:
    return tuple(length for length in shape if length != 1)


def arrange(batch: Tensor, shape: Shape, layout: str | None) -> Tensor:
    """The batch with samples of that shape. `layout` says where the batch has its channels."""
    stored = tuple(batch.shape[1:])
    if math.prod(stored) != math.prod(shape):
        raise _mismatch(stored, shape)
    samples = batch.reshape(len(batch), *long_axes(stored))
    if len(long_axes(shape)) <= 1:
        samples = _for_flat_model(samples, layout)
    elif samples.ndim == 2:
        samples = _from_flat(samples, shape, layout)
    else:
        samples = _from_shaped(samples, stored, shape, layout)
    return samples.reshape(len(batch), *shape).contiguous()


def _for_flat_model(samples: Tensor, layout: str | None) -> Tensor:
    """A flat model does not say which order it reads. It is taken to be torch's: channels first."""
    axes = tuple(samples.shape[1:])
    if len(axes) == 1 and layout == LAST:
        raise InputError("the samples and the model's input are both flat, so --layout cannot reorder them")
    if len(axes) < 3 or layout == FIRST:
        return samples
    if layout == LAST:
        return samples.movedim(-1, 1)
    if axes[0] <= _MOST_COLOURS < axes[-1]:
        return samples
    raise InputError(
        f"the samples have shape {axes} and the model's input is flat, so their order is not clear; pass "
        f"--layout {LAST} to move the last axis to the front, or --layout {FIRST} to flatten them as stored"
    )


def _from_flat(samples: Tensor, shape: Shape, layout: str | None) -> Tensor:
    if not _has_channels(shape) or layout in (None, _model_layout(shape)):
        return samples
    axes = long_axes(shape)
    stored = (*axes[1:], axes[0]) if layout == LAST else (axes[-1], *axes[:-1])
    return _other_layout(samples.reshape(len(samples), *stored), layout)


def _from_shaped(samples: Tensor, stored: Shape, shape: Shape, layout: str | None) -> Tensor:
    wanted = long_axes(shape)
    fitting = [
        name
        for name in (LAST, FIRST)
        if _has_channels(shape) and _other_layout(samples, name).shape[1:] == wanted
    ]
    if samples.shape[1:] == wanted:
        # Where all axes are equally long, only the option can tell that the order differs.
        differs = layout in fitting and layout != _model_layout(shape)
        return _other_layout(samples, layout) if differs else samples
    if layout in fitting:
        return _other_layout(samples, layout)
    if not fitting:
        raise _mismatch(stored, shape)
    raise InputError(
        f"the samples have shape {stored}, but the model takes {shape}; "
        f"pass --layout {fitting[0]} if that is how the file stores them"
    )


def _has_channels(shape: Shape) -> bool:
    """Images with several channels and signals of shape (channels, time) do; grey images do not."""
    return len(long_axes(shape)) >= min(len(shape), 3)


def _model_layout(shape: Shape) -> str:
    axes = long_axes(shape)
    return LAST if axes[-1] <= _MOST_COLOURS and axes[-1] < axes[0] else FIRST


def _other_layout(samples: Tensor, layout: str | None) -> Tensor:
    return samples.movedim(-1, 1) if layout == LAST else samples.movedim(1, -1)


def _mismatch(stored: Shape, shape: Shape) -> InputError:
    return InputError(
        f"the samples have shape {stored}, but the model takes {shape}; "
        "store them in that shape or flat, one after another along the first axis"
    )
