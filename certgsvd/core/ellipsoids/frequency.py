"""The ellipsoid of convolutional layers, in the Fourier basis (lemma `frequency-blocks`).

On a circular grid, with one multiplier for each channel, M commutes with translations. It is then block
diagonal, with one Hermitian block (channels × channels) for each frequency.
"""

import collections
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.ellipsoids import dense, steps
from certgsvd.core.ellipsoids.stages import Stage, joined
from certgsvd.core.ellipsoids.steps import LEAST_LENGTH, Weights
from certgsvd.core.graph import kernels, linear, ops
from certgsvd.core.graph.graph import Node, rule_for
from certgsvd.core.graph.ops import Shape
from certgsvd.core.rigor.definite import add_to_diagonal_, cover, diagonal, product_error
from certgsvd.core.rigor.norms import largest_eigenvalue
from certgsvd.core.rigor.rounding import inflate, mean, norm_up, up
from certgsvd.core.rigor.symbols import PHASE_ROUNDINGS, flat_position, half_spectrum, phases

CHUNK_ENTRIES = 2**19
# In the handover, the t of (A + E)M(A + E)ᵀ ⪯ (1 + t)·AMAᵀ + (1 + 1/t)·EMEᵀ.
CROSS_TERM = 2.0**-24


@dataclass(frozen=True)
class Spectrum:
    """The blocks at `half_spectrum(grid)`, or one real block for all. The others are their conjugates."""

    grid: Shape
    blocks: Tensor

    def reader(self) -> Callable[[Tensor], Tensor]:
        """A function from any frequencies (count × axes) to their blocks."""
        stored = flat_position(half_spectrum(self.grid), self.grid)

        def read(frequencies: Tensor) -> Tensor:
            own, opposite = (flat_position(sign * frequencies, self.grid) for sign in (1, -1))
            slots = torch.searchsorted(stored, own.minimum(opposite)).clamp(max=len(self.blocks) - 1)
            blocks = self.blocks[slots.to(self.blocks.device)]
            if (own > opposite).any():
                blocks.imag.mul_(torch.where(own > opposite, -1.0, 1.0).to(blocks.device)[:, None, None])
            return blocks

        return read

    def largest_eigenvalue(self) -> float:
        return largest_eigenvalue(_chunks(self.blocks))


def width(node: Node[Any]) -> int:
    return node.shape[1]


def from_diagonal(stage: Stage, variances: Tensor) -> Spectrum:
    """The ellipsoid after the stage, from M = diag(variances), by channel, for its only source."""
    block = variances.diag()[None].to(torch.complex128)
    return _through_linear(Spectrum(stage.sources[0].shape[2:], block), stage)


def advance(spectrum: Spectrum, stage: Stage, weights: Weights) -> Spectrum:
    """The ellipsoid after the stage. ProofFailure if the multipliers are too small."""
    chunks = _chunks(spectrum.blocks)
    passed = (steps.through_sector(chunk, stage, weights, width) for chunk in chunks)
    if weights.center is None:
        # Only its proof that the multipliers are large enough is needed.
        collections.deque(passed, 0)
        return from_diagonal(stage, weights.noise)
    size = sum(map(width, stage.sources))
    blocks = spectrum.blocks.new_empty(len(spectrum.blocks), size, size)
    for place, chunk in zip(blocks.split(len(chunks[0])), passed, strict=True):
        place.copy_(chunk)
    return _through_linear(Spectrum(spectrum.grid, blocks), stage)


def hand_over(spectrum: Spectrum, stage: Stage) -> Tensor:
    """The dense matrix after the first dense stage, whose only source is the spectrum's tensor."""
    channels, grid, blocks = spectrum.blocks.shape[-1], spectrum.grid, spectrum.blocks
    factor = dense.linear_factor(stage, blocks.real.new_ones(stage.sources[0].size))
    taps = factor.rows.reshape(len(factor.rows), channels, -1)
    outputs, read, frequencies = len(taps), spectrum.reader(), half_spectrum(grid)
    positions = torch.tensor(list(itertools.product(*map(range, grid))))
    copies = 1 + (flat_position(frequencies, grid) != flat_position(-frequencies, grid)).to(taps)
    total = taps.new_zeros(outputs, outputs)
    for chunk in torch.arange(len(frequencies)).split(max(4 * CHUNK_ENTRIES // (outputs * channels), 1)):
        factors = phases(frequencies[chunk], positions, grid).to(taps.device).T
        symbol = torch.complex(taps @ factors.real, taps @ factors.imag).movedim(-1, 0)
        half = symbol @ (read(frequencies[chunk]) * copies[chunk, None, None])
        left, right = (
            torch.view_as_real(part).transpose(0, 1).reshape(outputs, -1) for part in (half, symbol)
        )
        total.addmm_(left, right.T)
    peaks = diagonal(blocks).amax(0)
    sizes = inflate(taps.abs().sum(-1) @ steps.lengths(peaks), taps[0].numel()) + LEAST_LENGTH * (
        1 + peaks.sum()
    )
    terms = 2 * (len(positions) + PHASE_ROUNDINGS) + channels * (1 + len(frequencies)) + 8
    matrix = steps.matrix_above(
        total * ((1 + 2 * CROSS_TERM) / len(positions)), sizes.square(), product_error(terms, blocks)
    )
    moved = inflate(factor.errors * norm_up(steps.lengths(peaks)), 1).square()
    return add_to_diagonal_(matrix, cover(moved, 2 + 2 / CROSS_TERM, outputs))


def _chunks(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks.split(max(CHUNK_ENTRIES // blocks[0].numel(), 2))


def _through_linear(spectrum: Spectrum, stage: Stage) -> Spectrum:
    """Each block becomes the mean of K·M·Kᴴ over the frequencies that a stride folds onto it."""
    if not stage.linear:
        return spectrum
    grid, read, outputs = stage.after[0].shape[2:], spectrum.reader(), sum(map(width, stage.after))
    aliases = torch.tensor(
        list(itertools.product(*(range(0, fine, n) for fine, n in zip(spectrum.grid, grid, strict=True))))
    )
    taps = {
        node: kernels.taps_of(node.op.weight, node.op.groups).contiguous()
        for node in stage.linear
        if isinstance(node.op, ops.Conv)
    }
    sizes = {node: inflate(own.abs().sum(0), len(own)) for node, own in taps.items()}
    terms = 2 * steps.total_roundings(stage, _roundings) + len(aliases) + 4
    frequencies, widest = (
        half_spectrum(grid),
        max(outputs, spectrum.blocks.shape[-1], *map(width, stage.linear)),
    )
    result = spectrum.blocks.new_empty(len(frequencies), outputs, outputs)
    for chunk in torch.arange(len(frequencies)).split(max(CHUNK_ENTRIES // (len(aliases) * widest**2), 2)):
        fine = (frequencies[chunk, None] + aliases).flatten(0, 1)
        symbols = {node: _conjugate_symbol(node, own, fine) for node, own in taps.items()}
        blocks = read(fine)
        product = _push(stage, _push(stage, blocks, symbols).mH, symbols)
        squares = _magnitudes(stage, steps.lengths(diagonal(blocks)), sizes).square()
        if len(aliases) > 1:
            # Complex division multiplies by a reciprocal on every device.
            parts = torch.view_as_real(product.resolve_conj()).unflatten(0, (len(chunk), -1))
            product = torch.view_as_complex(mean(parts, 1)[:, 0])
            squares = squares.view(len(chunk), -1, outputs).amax(1)
        result[int(chunk[0]) : int(chunk[-1]) + 1] = steps.matrix_above(
            product, squares, product_error(terms, blocks)
        )
    return Spectrum(grid, result)


def _roundings(node: Node[Any]) -> int:
    if not isinstance(node.op, ops.Conv):
        return linear.roundings(node)
    return node.op.weight.shape[1] + math.prod(node.op.weight.shape[2:]) + PHASE_ROUNDINGS + 4


def _conjugate_symbol(node: Node[ops.Conv], taps: Tensor, frequencies: Tensor) -> Tensor:
    """As (frequencies, groups, out, in)."""
    factors = phases(frequencies, kernels.offsets_of(node.op), node.input_shapes[0][2:]).to(taps.device)
    return torch.complex(*(torch.tensordot(part, taps, 1) for part in (factors.real, -factors.imag)))


def _mix(rows: Tensor, matrices: Tensor) -> Tensor:
    grouped = rows.unflatten(-1, (matrices.shape[-3], -1)).transpose(-2, -3)
    return (grouped @ matrices.mT).transpose(-2, -3).flatten(-2)


# Each takes the node, a convolution's matrices or an Affine's gain, and rows whose last axis is the channels.
CHANNEL_RULES: dict[type, Callable[..., Tensor]] = {
    ops.Conv: lambda node, matrices, x: _mix(x, matrices[node]),
    ops.Affine: lambda node, matrices, x: x * linear.gain(node.op).reshape(-1),
    ops.Add: lambda node, matrices, a, b: a + b,
    ops.Concat: lambda node, matrices, *parts: joined(parts),
}


def _push(stage: Stage, rows: Tensor, symbols: dict[Node[Any], Tensor]) -> Tensor:
    """rows·Kᴴ, for the stage's symbol K at each frequency."""
    return stage.push(
        rows, width, lambda node, *inputs: rule_for(node, CHANNEL_RULES)(node, symbols, *inputs)
    )


def _magnitudes(stage: Stage, lengths: Tensor, sizes: dict[Node[Any], Tensor]) -> Tensor:
    def apply(node: Node[Any], *inputs: Tensor) -> Tensor:
        value = rule_for(node, CHANNEL_RULES)(node, sizes, *inputs).abs()
        # The last term covers an underflow within the symbol itself.
        return up(inflate(value, _roundings(node)) + LEAST_LENGTH * (1 + inputs[0].sum(-1, keepdim=True)))

    return stage.push(lengths, width, apply)
