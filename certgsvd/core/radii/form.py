"""L2 radii from the model's quadratic form, by one pass back and one forward (lemma `form-radius`).

The backward pass is CROWN's: it moves a margin's coefficients through each nonlinear node by a chosen
slope. Subtracting t times the form, taken about a *reference* that need not be a run of the model, leaves
one term for each neuron. The forward pass places the reference so that each term is least at an *anchor*
on the neuron's curve. That gives a number C with margin ≥ C − t‖x − x₀‖², and so a radius.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.intervals import rounding_of
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.slopes import decoded
from certgsvd.core.errors import ProofFailure
from certgsvd.core.forms.curves import least_cost
from certgsvd.core.forms.form import WIDEST, distinct_windows, from_windows, operand
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.enclose import enclose_at
from certgsvd.core.graph.graph import Node
from certgsvd.core.lipschitz.distances import length_up, sum_over
from certgsvd.core.radii.centres import Centres, centres_of
from certgsvd.core.radii.query import Query
from certgsvd.core.rigor.rounding import TINY, down, inflate, known_below, norm_up, up


def form_radii(
    query: Query, region: Region, specs: Tensor, least: Tensor, decisions: Mapping[str, Tensor]
) -> Tensor:
    """For margins `specs` (B, outputs), radii within the regions' on which they exceed `least`."""
    floor, scale = margin_floor(query, region, specs, decisions)
    radii = down(down(down(floor - least) / scale).sqrt())
    return torch.where(radii > 0, radii.minimum(region.radii), 0)


def margin_floor(
    query: Query, region: Region, specs: Tensor, decisions: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """C and t > 0, as (B,), with every execution's margin above C − t‖x − x₀‖² in the region. C may be −∞."""
    assert query.constants is not None
    graph, scale = query.graph, _decision(decisions, "scale", torch.float32, len(specs)).to(specs)
    centres, scale = centres_of(query, region), scale.clamp(1 / WIDEST, WIDEST)
    run = _Pass(query, centres, scale, decisions, rounding_of(graph))
    reference = run.at_input(region, run.backward(specs))
    shifts = query.constants.distances.carry(run.rounding * length_up(reference), run.forward)
    run.collect(specs * run.references[graph.output.index].reshape_as(specs))
    for index, sent in run.sent.items():
        for source in graph.nodes[index].inputs:
            run.size = run.size + sent * (run.lengths[source] + centres.sizes[source] + shifts[source])
    loss = shifts[graph.output.index] * norm_up(specs) + centres.execution_loss(specs[:, None])[:, 0]
    loss = inflate(loss + run.rounding * run.size, 4) + TINY**0.25
    return known_below(run.total - loss), scale


def _decision(decisions: Mapping[str, Tensor], key: str, dtype: torch.dtype, *shape: int) -> Tensor:
    found = decisions.get(key)
    if found is None or found.dtype != dtype or found.shape != shape:
        raise ProofFailure(f"a proof by the quadratic form needs '{key}', of shape {shape}")
    return found


@dataclass
class _Pass:
    """`total` gathers C. Its rounding is relative to `size`. `sent` bounds each node's backward terms."""

    query: Query
    centres: Centres
    scale: Tensor
    decisions: Mapping[str, Tensor]
    rounding: float

    def __post_init__(self) -> None:
        assert self.query.constants is not None
        self.form, self.distances = self.query.constants.form, self.query.constants.distances
        self.total, self.size = torch.zeros_like(self.scale), torch.zeros_like(self.scale)
        self.moves: dict[int, tuple[Tensor, Tensor]] = {}
        self.sent: dict[int, Tensor] = {}
        self.references: dict[int, Tensor] = {}
        self.lengths: dict[int, Tensor] = {}

    def collect(self, terms: Tensor) -> None:
        terms = terms.reshape(len(terms), -1)
        self.total, self.size = self.total + terms.sum(1), self.size + terms.abs().sum(1)

    def backward(self, specs: Tensor) -> Tensor:
        """The coefficients at the input. `moves` keeps those at each nonlinear node, and its choice."""
        graph = self.query.graph
        pending = {graph.output.index: specs.view(-1, *graph.output.shape)}
        for node in reversed(graph.nodes[1:]):
            a = pending.pop(node.index)
            if node.is_linear:
                moved = linear.adjoint(node, a)
                self.sent[node.index] = length_up(a) * self.distances.unsigned[node.index].norm
            else:
                moved = (self._through(node, a),)
            for source, part in zip(node.inputs, moved, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        return pending[0]

    def _through(self, node: Node[Any], a: Tensor) -> Tensor:
        term, shape = self.form[node.index], node.input_shapes[0]
        if isinstance(node.op, ops.Activation):
            tau = self._shares(f"slopes/{node.index}", a)
            self.moves[node.index] = a, tau
            self.sent[node.index] = length_up(a) * (term.center.abs() + term.radius).max()
            return a * (term.center + term.radius * tau)
        pooled = isinstance(node.op, ops.MaxPool)
        shape = (*shape[:2], *node.op.windows.shape) if pooled else shape
        b = _decision(self.decisions, f"coefficients/{node.index}", torch.float32, len(a), *shape).to(a)
        b = b.masked_fill(distinct_windows(node)[1], 0) if pooled else b
        self.moves[node.index], moved = (a, b), from_windows(node, b.abs()) if pooled else b
        self.sent[node.index] = length_up(moved)
        return from_windows(node, b) if pooled else b

    def _shares(self, key: str, like: Tensor) -> Tensor:
        return decoded(_decision(self.decisions, key, torch.int8, *like.shape).to(like.device), like.dtype)

    def at_input(self, region: Region, g: Tensor) -> Tensor:
        """Collect the input's term, and return its reference."""
        x, scale = region.centers, per_sample(self.scale, g)
        low, high = region.hull()
        low, high, step = down(low - x), up(high - x), g / (-2 * scale)
        if region.domain.is_bounded:
            floor, ceiling = (end.to(x) - x for end in region.domain.hull())
            step = step.maximum(floor).minimum(ceiling)
        rest = g + 2 * scale * step
        for terms in (torch.minimum(rest * low, rest * high), -g * step, -scale * step.square()):
            self.collect(terms)
        self.size = self.size + (length_up(g) + 2 * self.scale * length_up(step)) * region.radii
        self.references[0] = x + step
        self.lengths[0] = length_up(self.references[0])
        return self.references[0]

    def forward(self, node: Node[Any], shift: Tensor) -> Tensor:
        """Place the node's reference. Return a bound on the length of the error that rounding gives it."""
        inputs = [self.references[source] for source in node.inputs]
        if node.is_linear:
            unsigned, reference = self.distances.unsigned[node.index], linear.apply(node, *inputs)
            size = sum_over(node, self.lengths) * unsigned.norm + unsigned.offset
            error = self.rounding * size + TINY
        else:
            place = self._entrywise if isinstance(node.op, ops.Activation) else self._by_groups
            reference, error = place(node, inputs[0], shift)
        self.references[node.index], self.lengths[node.index] = reference, length_up(reference)
        return error

    def _entrywise(self, node: Node[ops.Activation], p: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """The reference, and the length of the node's error. `share` is κ, and `lever` is η/r."""
        term, (a, tau), (source,) = self.form[node.index], self.moves.pop(node.index), node.inputs
        key, weight = f"shares/{node.index}", per_sample(self.scale, a) / (term.radius.square() * term.limit)
        share = self._shares(key, a).relu() if key in self.decisions else (a < 0).to(a)
        lever = a * (term.radius * term.limit / per_sample(2 * self.scale, a))
        step, drop = share * tau * lever, share * term.radius * lever
        anchor = p + step
        value, doubt = enclose_at(node, anchor)
        self.collect((1 - tau) * (1 + tau) * (2 - share) * drop * a / 2)
        slip = self.rounding * (length_up(anchor) + length_up(step))
        reach = per_sample(inflate(self.centres.moved[source] + shift + slip, 2), p)
        box = down(self.centres.values[source] - reach), up(self.centres.values[source] + reach)
        curved = torch.where(term.radius > 0, a * (1 - share), 0)
        self.collect(least_cost(node.op, term, curved, tau, weight * (1 - self.rounding), anchor, box))
        steep = self.distances.gains[node.index] + term.center.abs().max()
        error = slip * steep + length_up(doubt) + self.rounding * (length_up(value) + length_up(drop))
        return value - term.center * step - drop, inflate(error, 4)

    def _by_groups(self, node: Node[Any], p: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """As `_entrywise`, for a node with the coefficients a on its output and b on its operand."""
        term, (a, b) = self.form[node.index], self.moves.pop(node.index)
        pooled = isinstance(node.op, ops.MaxPool)
        a = a.reshape(*b.shape[:-1], 1) if pooled else a
        step = b * (term.limit / per_sample(2 * self.scale, b))
        drop = a * (term.radius.square() * term.limit / per_sample(2 * self.scale, a))
        anchor = operand(node, p) + step
        if pooled:
            value, doubt = anchor.amax(-1, keepdim=True), a.new_zeros(len(a), 1)
        else:
            value, doubt = enclose_at(node, anchor)
        self.collect(a * drop / 2)
        # A pool's windows hold more entries than any node, so each is summed apart.
        self.collect((-b * step / 2).sum(-1))
        slip = (self.lengths[node.inputs[0]] + length_up(step)) * self.distances.gains[node.index]
        error = length_up(doubt) + self.rounding * (2 * slip + length_up(value) + length_up(drop))
        return (value - drop).view(-1, *node.shape), inflate(error, 4)
