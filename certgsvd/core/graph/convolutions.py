"""Convolutions of a batch of images and their adjoints, in which each output adds up its own products.

torch's CPU kernels are of that kind. On CUDA, cuDNN picks an algorithm by the user's settings and the free
memory, among them FFT and Winograd, and without cuDNN torch takes one image at a time. So there the whole
batch becomes one matrix product.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.graph.ops import Conv, ConvTranspose, Shape

# The matrix of patches holds each input once for every tap. Larger ones are formed in parts.
PATCH_ENTRIES = 2**26


def correlate(op: Conv | ConvTranspose, images: Tensor, padding: Shape) -> Tensor:
    """Cross-correlation of (N, C, *space) with the op's weight, after `padding` zeros at both ends."""
    if images.is_cuda:
        return correlate_by_patches(op, images, padding)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(padding) - 1]
    return convolve(images, op.weight, None, op.stride, padding, op.dilation, op.groups)


def spread(op: Conv | ConvTranspose, images: Tensor) -> Tensor:
    """The adjoint of `correlate` without padding."""
    if images.is_cuda:
        return spread_by_patches(op, images)
    transpose = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(op.stride) - 1]
    return transpose(images, op.weight, None, op.stride, 0, 0, op.groups, op.dilation)


def correlate_by_patches(op: Conv | ConvTranspose, images: Tensor, padding: Shape) -> Tensor:
    rank, matrices = len(padding), _matrices(op)
    patches = (
        F.pad(images, [zeros for zeros in reversed(padding) for _ in range(2)]) if any(padding) else images
    )
    for axis, (taps, step, gap) in enumerate(
        zip(op.weight.shape[2:], op.stride, op.dilation, strict=True), 2
    ):
        patches = patches.unfold(axis, (taps - 1) * gap + 1, step)[..., ::gap]

    def multiplied(part: Tensor) -> Tensor:
        # (channels, *taps, batch, *positions)
        columns = part.permute(1, *range(-rank, 0), 0, *range(2, 2 + rank))
        products = matrices @ columns.reshape(op.groups, matrices.shape[2], -1)
        return products.view(len(op.weight), *columns.shape[1 + rank :])

    return _in_parts(multiplied, patches, math.prod(patches.shape[1:]))


def spread_by_patches(op: Conv | ConvTranspose, images: Tensor) -> Tensor:
    matrices, patch = _matrices(op), (op.groups * op.weight.shape[1], *op.weight.shape[2:])

    def multiplied(part: Tensor) -> Tensor:
        products = matrices.mT @ part.transpose(0, 1).reshape(op.groups, matrices.shape[1], -1)
        total = products.view(*patch, len(part), *part.shape[2:])
        for axis, (step, gap) in enumerate(zip(op.stride, op.dilation, strict=True), -len(op.stride)):
            total = _overlapped(total.unbind(1), axis, step, gap)
        return total

    return _in_parts(multiplied, images, math.prod(patch) * math.prod(images.shape[2:]))


def _matrices(op: Conv | ConvTranspose) -> Tensor:
    """The weight as (groups, outputs, inputs × taps)."""
    return op.weight.flatten(1).unflatten(0, (op.groups, -1))


def _overlapped(taps: tuple[Tensor, ...], axis: int, step: int, gap: int) -> Tensor:
    """The sum of the taps, with position j of tap t at step·j + gap·t along that (negative) axis."""
    shape = list(taps[0].shape)
    span = (shape[axis] - 1) * step + 1
    shape[axis] = span + (len(taps) - 1) * gap
    total, earlier = taps[0].new_zeros(shape), (slice(None),) * (len(shape) + axis)
    for number, tap in enumerate(taps):
        places = slice(number * gap, number * gap + span, step)
        total[(*earlier, places)].add_(tap)
    return total


def _in_parts(multiplied: Callable[[Tensor], Tensor], batch: Tensor, entries: int) -> Tensor:
    """`multiplied` puts the channels first, and forms so many entries of patches for each image."""
    parts = batch.split(max(PATCH_ENTRIES // entries, 1))
    return torch.cat([multiplied(part).transpose(0, 1) for part in parts]).contiguous()
