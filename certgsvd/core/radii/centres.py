"""One float64 pass at the samples, which bounds its own errors and an execution's by L2 norms.

The errors of a linear node are taken at the sample, and the rest of the region adds the norm of the
node's unsigned matrix times a distance. No box is carried (lemma `norm-errors`).
"""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.batching import in_chunks
from certgsvd.core.crown.region import Region
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.enclose import enclose_at
from certgsvd.core.graph.execution import FLOOR, execution_error
from certgsvd.core.graph.fusion import WEIGHTED, folded_run, fused_roundings, product_roundings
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
# An entry of these errs by at most a constant plus a multiple of the length of what it reads.
LINEAR_ERRORS = (ops.Activation, ops.Length)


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


@dataclass(frozen=True)
class AtSamples:
    """What the pass finds at B samples, whatever their regions. The dictionaries are by node.

    `values` has the output, and any nodes that were kept. `lengths` (B,) bound the computed values'.
    `errors` (B,) bound the length of our error at a nonlinear node, and of an execution's at a linear one.
    The last node that computes has the latter entry by entry instead, in `last_error` (B, outputs).
    """

    values: Mapping[int, Tensor]
    lengths: Mapping[int, Tensor]
    errors: Mapping[int, Tensor]
    last_error: Tensor

    @property
    def logits(self) -> Tensor:
        return self.values[max(self.values)].reshape(self.last_error.shape)

    def __getitem__(self, rows: Tensor) -> "AtSamples":
        return _joined([self], lambda tensors: tensors[0][rows])


def _joined(parts: list[AtSamples], join: Callable[[list[Tensor]], Tensor]) -> AtSamples:
    tables = zip(*((part.values, part.lengths, part.errors) for part in parts), strict=True)
    values, lengths, errors = ({key: join([one[key] for one in own]) for key in own[0]} for own in tables)
    return AtSamples(values, lengths, errors, join([part.last_error for part in parts]))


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


def at_samples(query: Query, x: Tensor) -> AtSamples | None:
    """For many samples, with the output's values alone. None if some node's error depends on other values."""
    graph = query.graph
    if not all(
        isinstance(graph.nodes[i].op, LINEAR_ERRORS) or _is_negligible(query, graph.nodes[i])
        for i in graph.nonlinear
    ):
        return None
    return _joined(in_chunks(graph, len(x), lambda part, _: _forward(query, x[part], ())), torch.cat)


def _forward(query: Query, x: Tensor, kept: Container[int]) -> AtSamples:
    graph, last = query.graph, last_computed(query.graph).index
    values, lengths, errors = {0: x}, {0: length_up(x)}, {}
    last_error = x.new_zeros(len(x), graph.output.size)
    totals: dict[int, Tensor | None] = {}
    for node in graph.nodes[1:]:
        inputs, total = [values[source] for source in node.inputs], None
        if node.is_linear:
            value = linear.apply(node, *inputs)
            total = _total(query, node, inputs, totals.get(node.inputs[0])) if query.rounds else None
        else:
            value, ours = enclose_at(node, *inputs)
            errors[node.index] = length_up(ours)
        if total is not None and not _is_negligible(query, node):
            on_total, on_sum = error_shares(graph, node, query.arithmetic)
            error = (total * (on_total * SPARE)).add_(value.abs(), alpha=on_sum * SPARE)
            if node.index == last:
                last_error = error.reshape(len(x), -1)
            else:
                errors[node.index] = length_up(error)
        values[node.index], lengths[node.index], totals[node.index] = value, length_up(value), total
        for source in {source for source in node.inputs if graph.consumers[source][-1] == node.index}:
            totals.pop(source, None)
            if source not in kept:
                del values[source]
    return AtSamples(values, lengths, errors, last_error)


def _total(query: Query, node: Node[Any], inputs: list[Tensor], earlier: Tensor | None) -> Tensor | None:
    """The sum of a linear node's terms' magnitudes, given its first input's. None if it only moves values."""
    assert query.constants is not None
    unsigned = query.constants.distances.unsigned[node.index].node
    if earlier is not None and _folds(query.graph, node):
        return linear.apply(unsigned, earlier)
    moves = isinstance(node.op, ops.Reshape | ops.Gather)
    return None if moves else linear.apply(unsigned, *(x.abs() for x in inputs))


def centres_of(query: Query, region: Region, at: AtSamples | None = None) -> Centres:
    """`at` saves the pass at the region's centres. The result then has its `values` alone."""
    assert query.constants is not None
    graph = query.graph
    at = at or _forward(query, region.centers, {graph.nodes[index].inputs[0] for index in graph.nonlinear})
    reach = inflate(region.radii * query.euclidean, 1)
    rounded = torch.zeros_like(reach)
    if query.rounds:
        relative = PRECISIONS[query.arithmetic].unit * (at.lengths[0] + reach)
        rounded = (relative + FLOOR * math.sqrt(graph.input.size)) * SPARE
    # The distances that our own rounding, an execution's and the region each cause.
    distances = query.constants.distances.carry(
        torch.stack([torch.zeros_like(reach), rounded, reach]), _Pass(query, at).add
    )
    moved = {index: inflate(own[0] + own[2], 1) for index, own in distances.items()}
    sizes = {index: inflate(at.lengths[index] + own, 1) for index, own in moved.items()}
    doubt, drift, _ = distances[graph.output.index]
    if query.rounds:
        largest = torch.stack([sizes[index] + own[1] for index, own in distances.items()]).amax(0)
        drift = torch.where((largest * SPARE <= LARGEST) & norms_apply(query), drift, math.inf)
    return Centres(at.values, moved, sizes, doubt, drift, at.last_error)


class _Pass:
    """Gives `Distances.carry` each node's errors in the regions, from those at the samples.

    `_linear` and `_nonlinear` return the lengths of our error and of an execution's.
    Their `reach` bounds how far the executed inputs are from the computed ones, anywhere in the region.
    """

    def __init__(self, query: Query, at: AtSamples) -> None:
        assert query.constants is not None
        self.query, self.graph, self.at = query, query.graph, at
        self.unsigned = query.constants.distances.unsigned
        # For each linear node, how far its terms' magnitudes can move.
        self.spreads: dict[int, Tensor] = {}

    def add(self, node: Node[Any], distances: Tensor) -> Tensor:
        """The lengths of our error and of an execution's, and 0 for the region."""
        reach = inflate(distances.sum(0), 2)
        ours, executed = (self._linear if node.is_linear else self._nonlinear)(node, reach)
        return torch.stack([ours, executed, torch.zeros_like(ours)])

    def _nonlinear(self, node: Node[Any], reach: Tensor) -> tuple[Tensor, Tensor]:
        ours, (source,) = self.at.errors[node.index], node.inputs
        if _is_negligible(self.query, node):
            return ours, torch.full_like(reach, float(largest_errors(self.query)[node.index]))
        if isinstance(node.op, LINEAR_ERRORS):
            at_zero, slope = _error_line(self.query, node)
            return ours, (at_zero + slope * (self.at.lengths[source] + reach)) * SPARE
        x = self.at.values[source]
        side = per_sample(reach, x)
        ranges = {source: (down(x - side), up(x + side))}
        return ours, length_up(execution_error(self.graph, node, ranges, self.query.arithmetic))

    def _linear(self, node: Node[Any], reach: Tensor) -> tuple[Tensor, Tensor]:
        unsigned = self.unsigned[node.index]
        size = inflate(sum_over(node, self.at.lengths) * unsigned.norm + unsigned.offset, 3)
        ours = inflate(gamma(linear.roundings(node)) * size, 1)
        if not self.query.rounds:
            return ours, torch.zeros_like(ours)
        if _folds(self.graph, node):
            reach = reach + self.spreads[node.inputs[0]]
        spread = self.spreads[node.index] = reach * unsigned.norm
        if _is_negligible(self.query, node):
            return ours, torch.full_like(ours, float(largest_errors(self.query)[node.index]))
        on_total, on_sum = error_shares(self.graph, node, self.query.arithmetic)
        elsewhere = ((on_total + on_sum) * spread + on_sum * ours + FLOOR * math.sqrt(node.size)) * SPARE
        return ours, elsewhere + self.at.errors.get(node.index, 0.0)


def _is_negligible(query: Query, node: Node[Any]) -> bool:
    return bool(largest_errors(query)[node.index] <= NEGLIGIBLE)


def _folds(graph: Graph, node: Node[Any]) -> bool:
    """Whether a runtime may fold the node before into this one."""
    return len(node.inputs) == 1 and len(folded_run(graph, node)) > 1


def _error_line(query: Query, node: Node[Any]) -> Tensor:
    """For LINEAR_ERRORS, the length of the error at 0, and what each unit of the input's length adds."""
    if (key := f"error line {node.index}") not in query.shared:
        source = query.graph.nodes[node.inputs[0]]
        # A Length would overflow on the whole cube. Its range depends on its input's length alone.
        end = LARGEST * SPARE / math.sqrt(source.size) if isinstance(node.op, ops.Length) else LARGEST
        ends = torch.tensor([0.0, end], dtype=torch.float64, device=query.graph.device)
        high = ends[:, None].expand(2, source.size).reshape(2, *source.shape)
        errors = execution_error(query.graph, node, {source.index: (-high, high)}, query.arithmetic)
        slope = errors[1].max() / (end * math.sqrt(source.size / node.size))
        if getattr(node.op, "kind", None) == "clamp":  # its error levels off, so the chord is too flat
            slope = slope.clamp(min=PRECISIONS[query.arithmetic].relative(2))
        query.shared[key] = torch.stack([length_up(errors)[0], slope])
    return query.shared[key]


def error_shares(graph: Graph, node: Node[Any], arithmetic: Arithmetic) -> tuple[float, float]:
    """An entry of a linear node errs by at most these shares of its terms' total magnitude and of its own."""
    precision = PRECISIONS[arithmetic]
    terms, roundings = fused_roundings(graph, node, precision)
    if arithmetic != Arithmetic.FLOAT32:
        return precision.in_sum(terms, roundings), 0.0
    if not _is_one_sum(graph, node):
        # A scaling has no term of its own in a sum that it is fused with (lemma `scaled-sums`).
        return precision.in_sum(0 if _only_scales(node) else terms, roundings), 0.0
    roundings = product_roundings(graph, node)
    plain = precision.in_sum(terms, roundings)
    # No partial sum exceeds both the positive terms' sum and the negative terms' (lemma `halved-sums`).
    steps = terms * precision.unit
    on_total = precision.in_sum(1, roundings) + steps * (0.5 + plain)
    return (on_total, steps / 2) if on_total < plain else (plain, 0.0)


def _is_one_sum(graph: Graph, node: Node[Any]) -> bool:
    """Whether no folding can split the node's sum of products into several."""
    if not isinstance(node.op, WEIGHTED) or getattr(node.op, "executed_terms", False):
        return False
    return all(_only_scales(other) for other in folded_run(graph, node) if isinstance(other.op, ops.Affine))


def _only_scales(node: Node[Any]) -> bool:
    return isinstance(node.op, ops.Affine) and not (node.op.center.any() or node.op.shift.any())
