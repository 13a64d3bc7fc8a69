"""The ellipsoid as one matrix M (entries × entries) over all live tensors, flattened and joined.

While M has low rank, as after a narrow layer, it is kept as a factor G (entries × k) with M = GGᵀ.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.ellipsoids import steps
from certgsvd.core.ellipsoids.stages import Stage, joined
from certgsvd.core.ellipsoids.steps import LEAST_LENGTH, Weights
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import linear
from certgsvd.core.graph.graph import Node
from certgsvd.core.rigor.definite import add_to_diagonal_, completion, cover, diagonal, root_above
from certgsvd.core.rigor.gram import gram_above
from certgsvd.core.rigor.rounding import down, gamma, inflate, norm_up, up

width = operator.attrgetter("size")

CHUNK_ENTRIES = 2**20
# The share of the unit ball that is set aside for a factor's own rounding.
RESERVE = 2.0**-30
# From this width on, an output that is twice as wide as its sources stays a factor. Only last digits differ.
WIDE_OUTPUT = 512


@dataclass(frozen=True)
class Factor:
    """M = GGᵀ for one matrix G whose row i is within errors[i], in norm, of that of `rows` (entries × k)."""

    rows: Tensor
    errors: Tensor


Ellipsoid = Factor | Tensor


def as_matrix(ellipsoid: Ellipsoid) -> Tensor:
    return gram_above(ellipsoid.rows, ellipsoid.errors) if isinstance(ellipsoid, Factor) else ellipsoid


def from_diagonal(stage: Stage, variances: Tensor) -> Ellipsoid:
    """The ellipsoid after the stage, from M = diag(variances) for its last source and 0 for the others."""
    factor = linear_factor(stage, steps.lengths(variances))
    return factor if factor.rows.shape[1] < len(factor.rows) else as_matrix(factor)


def advance(ellipsoid: Ellipsoid, stage: Stage, weights: Weights) -> Ellipsoid:
    """The ellipsoid after the stage. ProofFailure if the multipliers are too small."""
    if isinstance(ellipsoid, Factor):
        return _advance_factor(ellipsoid, stage, weights)
    matrix = steps.through_sector(ellipsoid, stage, weights, width)
    if not len(matrix):
        return from_diagonal(stage, weights.noise)
    if weights.center is None:
        matrix = steps.with_noise(matrix, weights.noise)
    if not stage.linear:
        return matrix
    squares = magnitudes(stage, steps.lengths(diagonal(matrix))).square()
    return steps.matrix_above(_push(stage, _push(stage, matrix).T), squares, gamma(2 * roundings(stage) + 4))


def advance_last(ellipsoid: Ellipsoid, stage: Stage, weights: Weights) -> Ellipsoid:
    """As `advance`, for a section's last stage (lemma `wide-output`)."""
    if sum(map(width, stage.after)) < max(2 * sum(map(width, stage.sources)), WIDE_OUTPUT):
        return advance(ellipsoid, stage, weights)
    root = root_above(as_matrix(advance(ellipsoid, replace(stage, linear=(), after=stage.sources), weights)))
    slack = inflate(gamma(roundings(stage) + 4) * (norm_up(root) + LEAST_LENGTH), 3)
    return Factor(_push(stage, root.T).T, magnitudes(stage, slack))


def linear_factor(stage: Stage, scales: Tensor) -> Factor:
    """The stage's matrix on its last source times diag(scales), worked out from its shorter side."""
    before = sum(map(width, stage.sources[:-1]))
    outputs = sum(map(width, stage.after))
    if len(scales) <= outputs:
        rows = _push(stage, F.pad(scales.diag(), (before, 0))).T
    else:
        rows = _pull(stage, torch.eye(outputs, dtype=scales.dtype, device=scales.device))[:, before:] * scales
    return Factor(
        rows, inflate(gamma(roundings(stage) + 4) * magnitudes(stage, F.pad(scales, (before, 0))), 2)
    )


def roundings(stage: Stage) -> int:
    # On the way back, a node also adds up what its consumers send.
    return steps.total_roundings(stage, linear.roundings) + sum(len(node.inputs) for node in stage.linear)


def magnitudes(stage: Stage, sizes: Tensor) -> Tensor:
    """An upper bound on the stage's linear nodes with every term made positive, applied to the sizes."""
    seen = [sizes]

    def apply(node: Node[Any], *inputs: Tensor) -> Tensor:
        seen.append(inflate(_forward(linear.absolute(node), *inputs), linear.roundings(node)) + LEAST_LENGTH)
        return seen[-1]

    result = stage.push(sizes[None], width, apply)[0]
    # An underflow on the way back is multiplied by the sizes at its node.
    return inflate(result + LEAST_LENGTH * (1 + sum(values.sum() for values in seen)), 2)


def _advance_factor(factor: Factor, stage: Stage, weights: Weights) -> Ellipsoid:
    """Lemma `factor-step`."""
    device = factor.rows.device
    operand, passing = (
        stage.positions(nodes, width, device) for nodes in ([stage.operand], stage.sources[:-1])
    )
    room = _room(factor, operand[weights.uncertain], weights.limits)
    if weights.center is None and not len(passing):
        completion(room, room[:, :0])
        return from_diagonal(stage, weights.noise)
    rows, errors = factor.rows[passing], factor.errors[passing]
    if weights.center is None:
        rows, errors = F.pad(rows, (0, 0, 0, len(weights.noise))), F.pad(errors, (0, len(weights.noise)))
    else:
        rows = torch.cat([rows, factor.rows[operand] * weights.center[:, None]])
        errors = torch.cat([errors, up(factor.errors[operand] * weights.center.abs())])
    slack = inflate(errors + gamma(roundings(stage) + 4) * (norm_up(rows) + LEAST_LENGTH), 3)
    moved = cover(magnitudes(stage, slack).square(), 2 / RESERVE, sum(map(width, stage.after)))
    total = completion(room, _push(stage, rows.T)).add_(as_matrix(from_diagonal(stage, weights.noise)))
    return add_to_diagonal_(steps.matrix_above(total, diagonal(total), gamma(4)), moved)


def _room(factor: Factor, uncertain: Tensor, limits: Tensor) -> Tensor:
    """A matrix below (1 − RESERVE)·I − Σ gᵢgᵢᵀ/limitᵢ, over the uncertain rows g of the exact factor."""
    terms = factor.rows.shape[1]
    room = factor.rows.new_zeros(terms, terms)
    if len(uncertain):
        scales = up(1 / down(down(limits.sqrt())))
        scaled = factor.rows[uncertain] * scales[:, None]
        error = norm_up(inflate(factor.errors[uncertain] * scales + gamma(2) * norm_up(scaled), 3))
        room = -gram_above(scaled.T, error.expand(terms))
    diagonal(room).copy_(down(diagonal(room) + (1 - RESERVE)))
    if not diagonal(room).isfinite().all():
        raise ProofFailure("the ellipsoid overflowed")
    return room


def _forward(node: Node[Any], *inputs: Tensor) -> Tensor:
    shaped = (x.reshape(len(x), *shape) for x, shape in zip(inputs, node.input_shapes, strict=True))
    return linear.forward(node, *shaped).reshape(len(inputs[0]), -1)


def _chunks(stage: Stage, rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(max(CHUNK_ENTRIES // max(map(width, (*stage.sources, *stage.linear))), 256))


def _push(stage: Stage, rows: Tensor) -> Tensor:
    """rows·Φᵀ, for the stage's linear map Φ."""
    return torch.cat([stage.push(chunk, width, _forward) for chunk in _chunks(stage, rows)])


def _pull(stage: Stage, rows: Tensor) -> Tensor:
    """rows·Φ."""
    results = []
    for chunk in _chunks(stage, rows):
        parts = chunk.split([node.size for node in stage.after], 1)
        values = {node.index: part for node, part in zip(stage.after, parts, strict=True)}
        for node in reversed(stage.linear):
            sent = linear.adjoint(node, values.pop(node.index).reshape(len(chunk), *node.shape))
            for source, part in zip(node.inputs, sent, strict=True):
                part = part.reshape(len(chunk), -1)
                values[source] = values[source] + part if source in values else part
        results.append(joined([values[node.index] for node in stage.sources]))
    return torch.cat(results)
