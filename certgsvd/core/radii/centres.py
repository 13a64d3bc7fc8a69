"""One float64 pass at the samples, which bounds its own errors and an execution's by L2 norms.

The errors of a linear node are taken at the sample, and the rest of the region adds the norm of the
node's unsigned matrix times a distance. No box is carried (lemma `norm-errors`).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.region import Region
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.enclose import enclose_at
from certgsvd.core.graph.execution import FLOOR, execution_error
from certgsvd.core.graph.fusion import WEIGHTED, folded_run, fused_roundings
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.precision import PRECISIONS
from certgsvd.core.lipschitz.distances import length_up, sum_over
from certgsvd.core.options import Arithmetic
from certgsvd.core.radii.classifier import last_computed
from certgsvd.core.radii.query import Query
from certgsvd.core.rigor.rounding import down, gamma, inflate, norm_up, up

# Overflow is ruled out once for the model, for values up to this. A larger tensor proves nothing.
LARGEST = 2.0**24
# An error that stays below this length for all such values is not worked out for each sample.
NEGLIGIBLE = 2.0**-40
# Covers the 2⁻²⁰ that `execution_error` adds, and the float64 rounding of an error's bound.
SPARE = 1 + 2.0**-19


@dataclass(frozen=True)
class Centres:
    """For B regions. The dictionaries are by node.

    `values` are computed at the centres, for the output and the inputs of nonlinear nodes. Anywhere in the
    region, a node's exact value is within `moved` (B,) of the computed one, and no longer than `sizes` (B,).
    At the centre, the exact output is within `doubt` (B,). In the region, the executed output is the exact
    one plus a vector no longer than `drift` (B,), plus one within ±`last_error` (B, outputs).
    After an overflow, any of these may be infinite or NaN.
    """

    values: Mapping[int, Tensor]
    moved: Mapping[int, Tensor]
    sizes: Mapping[int, Tensor]
    doubt: Tensor
    drift: Tensor
    last_error: Tensor

    def execution_loss(self, specs: Tensor) -> Tensor:
        """How much of each margin of `specs` (B, m, outputs) an execution can lose: (B, m)."""
        entrywise = (specs.abs() @ self.last_error[..., None])[..., 0]
        return inflate(entrywise + self.drift[:, None] * norm_up(specs), specs.shape[2] + 2)


def largest_errors(query: Query) -> Tensor:
    """For each node, a bound on the length of its execution error while no value passes LARGEST."""
    if "largest errors" not in query.shared:
        graph, end = query.graph, torch.full((), LARGEST, dtype=torch.float64, device=query.graph.device)
        ranges = {
            node.index: (-end.expand(1, *node.shape), end.expand(1, *node.shape)) for node in graph.nodes
        }
        errors = [execution_error(graph, node, ranges, query.arithmetic) for node in graph.nodes]
        query.shared["largest errors"] = torch.cat(list(map(length_up, errors))).cpu()
    return query.shared["largest errors"]


def norms_apply(query: Query) -> bool:
    """Whether no linear node can overflow below LARGEST, as float16 would, or has weights in doubt."""
    nodes = [node for node in query.graph.nodes if node.is_linear or not node.inputs]
    doubtful = any(getattr(node.op, "executed_error", None) is not None for node in nodes)
    return not query.rounds or (
        not doubtful and bool(largest_errors(query)[[node.index for node in nodes]].isfinite().all())
    )


def centres_of(query: Query, region: Region) -> Centres:
    assert query.constants is not None
    graph, run = query.graph, _Pass(query, region.centers)
    reach = inflate(region.radii * query.euclidean, 1)
    rounded = torch.zeros_like(reach)
    if query.rounds:
        relative = PRECISIONS[query.arithmetic].unit * (run.lengths[0] + reach)
        rounded = (relative + FLOOR * math.sqrt(graph.input.size)) * SPARE
    # The distances that our own rounding, an execution's and the region each cause.
    distances = query.constants.distances.carry(
        torch.stack([torch.zeros_like(reach), rounded, reach]), run.add
    )
    moved = {index: inflate(own[0] + own[2], 1) for index, own in distances.items()}
    sizes = {index: inflate(run.lengths[index] + own, 1) for index, own in moved.items()}
    doubt, drift, _ = distances[graph.output.index]
    if query.rounds:
        largest = torch.stack([sizes[index] + own[1] for index, own in distances.items()]).amax(0)
        drift = torch.where((largest * SPARE <= LARGEST) & norms_apply(query), drift, math.inf)
    return Centres(run.values, moved, sizes, doubt, drift, run.last_error)


class _Pass:
    """Computes the nodes as `Distances.carry` asks for their errors.

    `_linear` and `_nonlinear` return a node's value and the lengths of our error and of an execution's.
    Their `reach` bounds how far the executed inputs are from the computed ones, anywhere in the region.
    """

    def __init__(self, query: Query, x: Tensor) -> None:
        assert query.constants is not None
        self.query, self.graph, self.unsigned = query, query.graph, query.constants.distances.unsigned
        self.values, self.lengths = {0: x}, {0: length_up(x)}
        self.kept = {self.graph.output.index, *(self.graph.nodes[i].inputs[0] for i in self.graph.nonlinear)}
        self.readers = [len(readers) for readers in self.graph.consumers]
        # For a node that may be folded into the next: its terms' magnitudes, and how far they can move.
        self.terms: dict[int, tuple[Tensor, Tensor]] = {}
        self.last_error = x.new_zeros(len(x), self.graph.output.size)

    def add(self, node: Node[Any], distances: Tensor) -> Tensor:
        """Compute the node. Return the lengths of our error and of an execution's, and 0 for the region."""
        reach = inflate(distances.sum(0), 2)
        value, ours, executed = (self._linear if node.is_linear else self._nonlinear)(node, reach)
        self.values[node.index], self.lengths[node.index] = value, length_up(value)
        for source in node.inputs:
            self.readers[source] -= 1
            if not self.readers[source]:
                self.terms.pop(source, None)
                if source not in self.kept:
                    del self.values[source]
        return torch.stack([ours, executed, torch.zeros_like(ours)])

    def _nonlinear(self, node: Node[Any], reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.values[node.inputs[0]]
        (value, ours), largest = enclose_at(node, x), float(largest_errors(self.query)[node.index])
        executed = torch.full_like(reach, largest)
        if not largest <= NEGLIGIBLE:
            side = per_sample(reach, x)
            ranges = {node.inputs[0]: (down(x - side), up(x + side))}
            executed = length_up(execution_error(self.graph, node, ranges, self.query.arithmetic))
        return value, length_up(ours), executed

    def _linear(self, node: Node[Any], reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, unsigned = [self.values[source] for source in node.inputs], self.unsigned[node.index]
        value, largest = linear.apply(node, *inputs), float(largest_errors(self.query)[node.index])
        size = inflate(sum_over(node, self.lengths) * unsigned.norm + unsigned.offset, 3)
        ours = inflate(gamma(linear.roundings(node)) * size, 1)
        if not self.query.rounds:
            return value, ours, torch.zeros_like(ours)
        if len(node.inputs) == 1 and len(folded_run(self.graph, node)) > 1:
            earlier, spread = self.terms[node.inputs[0]]
            magnitudes, reach = [earlier], reach + spread
        else:
            magnitudes = [x.abs() for x in inputs]
        total, spread = linear.apply(unsigned.node, *magnitudes), reach * unsigned.norm
        self.terms[node.index] = total, spread
        if largest <= NEGLIGIBLE:
            return value, ours, torch.full_like(ours, largest)
        on_total, on_sum = error_shares(self.graph, node, self.query.arithmetic)
        # The error at the sample, entry by entry, and the length of what the rest of the region adds.
        error = (total * (on_total * SPARE)).add_(value.abs(), alpha=on_sum * SPARE)
        elsewhere = ((on_total + on_sum) * spread + on_sum * ours + FLOOR * math.sqrt(node.size)) * SPARE
        if node.index == last_computed(self.graph).index:
            self.last_error = error.reshape(len(value), -1)
            return value, ours, elsewhere
        return value, ours, length_up(error) + elsewhere


def error_shares(graph: Graph, node: Node[Any], arithmetic: Arithmetic) -> tuple[float, float]:
    """An entry of a linear node errs by at most these shares of its terms' total magnitude and of its own."""
    precision = PRECISIONS[arithmetic]
    terms, roundings = fused_roundings(graph, node, precision)
    plain = precision.in_sum(terms, roundings)
    if arithmetic != Arithmetic.FLOAT32 or not _is_one_sum(graph, node):
        return plain, 0.0
    # No partial sum exceeds both the positive terms' sum and the negative terms' (lemma `halved-sums`).
    steps = terms * precision.unit
    on_total = precision.in_sum(1, roundings) + steps * (0.5 + plain)
    return (on_total, steps / 2) if on_total < plain else (plain, 0.0)


def _is_one_sum(graph: Graph, node: Node[Any]) -> bool:
    """Whether no folding can split the node's sum of products into several."""
    if not isinstance(node.op, WEIGHTED) or getattr(node.op, "executed_terms", False):
        return False
    affines = [other.op for other in folded_run(graph, node) if isinstance(other.op, ops.Affine)]
    return not any(op.center.any() or op.shift.any() for op in affines)
