"""The nodes of a proof tree, and the bounds that close them (lemma `subproblems`).

A *counterexample* is an execution, from an input of the region, that satisfies the clause. A *subproblem*
is a set of counterexamples: those within a range for each *entry*, and within a cut. The entries are those of
the exact input, and then those of each node that a nonlinear node reads. It is *closed* if it is empty.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from certgsvd.core.crown import offsets
from certgsvd.core.crown.backward import State
from certgsvd.core.crown.batching import full_chunk
from certgsvd.core.crown.correlations import correlate
from certgsvd.core.crown.cuts import Cut
from certgsvd.core.crown.intervals import Enclosure
from certgsvd.core.crown.propagation import Problem, by_output_box, by_substitution, propagate
from certgsvd.core.crown.refinement import Refiner, all_unsettled
from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.slopes import MARGINS
from certgsvd.core.crown.windows import Part
from certgsvd.core.graph.activations import Interval
from certgsvd.core.graph.graph import Graph
from certgsvd.core.rigor.rounding import TINY, gamma, known_below
from certgsvd.core.trees.obligations import Obligation

NO_CLAUSE = -1


def ranged_nodes(graph: Graph) -> dict[int, slice]:
    """The nodes whose entries have ranges, with the places of those after the input's."""
    places, first = {}, graph.input.size
    for index in sorted({source for reader in graph.nonlinear for source in graph.nodes[reader].inputs}):
        places[index] = slice(first, first := first + graph.nodes[index].size)
    return places


@dataclass(frozen=True, eq=False)
class Subproblems:
    """B subproblems: the `root` (B,) that each is part of, its `clause` (B,), and ranges (B, entries).

    With NO_CLAUSE, every execution counts as a counterexample. `normal` and `level` are the cut.
    """

    root: Tensor
    clause: Tensor
    low: Tensor
    high: Tensor
    normal: Tensor
    level: Tensor

    def __len__(self) -> int:
        return len(self.root)

    def __getitem__(self, rows: Tensor | slice) -> "Subproblems":
        return Subproblems(*(part[rows] for part in vars(self).values()))

    @staticmethod
    def joined(parts: Sequence["Subproblems"]) -> "Subproblems":
        return Subproblems(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def empty(self) -> Tensor:
        return (self.low > self.high).any(1)

    def narrowed(self, rows: Tensor, entries: Tensor, values: Tensor, above: Tensor) -> "Subproblems":
        """In subproblem rows[i], entries[i] is at least values[i] where above[i], and else at most that."""
        places = rows * self.low.shape[1] + entries
        low = self.low.flatten().scatter_reduce(0, places, values.where(above, -torch.inf), "amax")
        high = self.high.flatten().scatter_reduce(0, places, values.where(~above, torch.inf), "amin")
        return replace(self, low=low.view_as(self.low), high=high.view_as(self.high))


@dataclass(frozen=True, eq=False)
class Duals:
    """What K bounds on each of B subproblems are made of. Any values are sound.

    `weights` (B, K, R) combine the clause's rows; a negative one counts as 0. `slopes` (B, 1, size) tune some
    nonlinear nodes, as in `crown.slopes`. `multipliers` (B, entries) weigh the ends of the ranges, as in
    β-CROWN (Wang et al., 2021).
    """

    weights: Tensor
    slopes: Mapping[int, Tensor] = field(default_factory=dict)
    multipliers: Tensor | None = None


class Roots:
    """One pass over some `regions` of an obligation. What it finds holds in all their subproblems."""

    def __init__(self, obligation: Obligation, regions: Tensor, refiner: Refiner) -> None:
        self.obligation, self.regions, self.graph = obligation, regions, obligation.graph
        self.places, self.lookback = ranged_nodes(self.graph), refiner.lookback
        self.problem = Problem(self.graph, obligation.region[regions], obligation.arithmetic)
        self.state = propagate(self.problem, slice(0, len(regions)), refiner, {}, full_chunk(self.graph))

    def whole(self) -> Subproblems:
        low, high = self._ranges(self.state)
        roots, inputs = torch.arange(len(low), device=low.device), low[:, : self.graph.input.size]
        normal, level = torch.zeros_like(inputs), torch.zeros_like(low[:, 0])
        return Subproblems(roots, torch.full_like(roots, NO_CLAUSE), low, high, normal, level)

    def clipped(self, parts: Subproblems) -> Subproblems:
        size, cut = self.graph.input.size, Cut(parts.normal, parts.level)
        low, high = parts.low.clone(), parts.high.clone()
        low[:, :size], high[:, :size] = cut.clip(low[:, :size], high[:, :size], self.state.rounding)
        return replace(parts, low=low, high=high)

    def refined(self, parts: Subproblems, tuned: Iterable[int] = ()) -> tuple[Subproblems, State]:
        """A new pass over each subproblem, which narrows its ranges and its rounding errors.

        It also bounds how the factors move together in each product among the `tuned` nodes.
        """
        problem, size = self.problem[parts.root], self.graph.input.size
        region = replace(problem.region, box=self._ends(parts, 0, slice(size)))
        imposed = {index: self._ends(parts, index, place) for index, place in self.places.items()}
        problem = replace(problem, region=region, imposed=imposed, cut=Cut(parts.normal, parts.level))
        refiner = all_unsettled(self.graph, self.lookback)
        state = propagate(problem, slice(None), refiner, {}, full_chunk(self.graph))
        for index in tuned:
            correlate(state, self.graph.nodes[index], self.lookback)
        low, high = self._ranges(state)
        return replace(parts, low=low, high=high), state

    def inherited(self, parts: Subproblems) -> State:
        """The roots' pass, with each subproblem's ranges of nodes. The input keeps its whole region."""
        state, rows, known = self.state, parts.root, {}
        for index in {0, self.graph.output.index, *self.graph.nonlinear, *self.places}:
            x = state.known[index]
            ends = (
                self._ends(parts, index, self.places[index])
                if index in self.places
                else (x.low[rows], x.high[rows])
            )
            projected = None if x.projected is None else x.projected[:, rows]
            known[index] = Enclosure(*ends, x.reference[rows], x.error[rows], x.allowance[rows], projected)
        region = state.region[rows]
        at_input = offsets.input_bound(region, known[0].reference, state.rounding)
        return State(
            self.graph, region, {}, state.rounding, state.entries, at_input, state.underflow[rows], known
        )

    def bound(self, parts: Subproblems, state: State, duals: Duals) -> tuple[Tensor, Cut]:
        """Lower bounds (B, K) on the weighted sums of row − limit, and the cuts (B, K) that those give.

        A sum is at most 0 in a counterexample, so a positive bound closes the subproblem.
        """
        specs, direct, constant = self._combined(parts, state, duals.weights)
        normal, offset = self._substituted(state, specs, duals)
        rounding, reference = state.rounding, state.known[0].reference.flatten(1)[:, None]
        by_box = torch.full_like(offset, -torch.inf)
        if direct is not None:
            normal, constant = normal + direct, constant + (direct * reference).sum(2)
        elif duals.multipliers is None:
            # With multipliers, a search needs the bound that they give, even where it is the worse one.
            by_box = by_output_box(state, specs)
            by_box = by_box + constant - rounding * by_box.abs()
        # From here on, the weighted sum is at least offset + normal·(x − reference).
        offset = offset + constant - rounding * offset.abs()
        pad = rounding * (normal.abs() * self._sizes(state)).sum(2) + TINY
        level = (normal * reference).sum(2) - offset + pad
        usable = level.isfinite()
        cut = Cut(normal.where(usable[..., None], 0), level.where(usable, 0))
        samples, ids = (torch.arange(count, device=specs.device) for count in specs.shape[:2])
        lowest = state.at_input(normal, Rows(samples, ids.expand(len(samples), -1), len(ids), {}), None)
        return known_below(offset + lowest).maximum(known_below(by_box)), cut

    def _substituted(self, state: State, specs: Tensor, duals: Duals) -> tuple[Tensor, Tensor]:
        """A normal (B, K, inputs) and an offset (B, K) with specs·y ≥ offset + normal·(x − reference)."""
        size = self.graph.input.size
        normal = specs.new_zeros(*specs.shape[:2], size)

        def record(a: Tensor, rows: Rows, part: Part) -> Tensor:
            normal[rows.samples[:, None], rows.ids] = rows.widened(a, part, None, size)
            return torch.zeros_like(a[..., 0])

        slopes = {f"{MARGINS}/{index}": value for index, value in duals.slopes.items()}
        state = replace(state, slopes=slopes, at_input=record)
        if duals.multipliers is not None:
            state.multipliers = {index: duals.multipliers[:, place] for index, place in self.places.items()}
        return normal, by_substitution(state, specs)

    def _combined(
        self, parts: Subproblems, state: State, weights: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Coefficients on the output and on the input, and a constant that pays for their rounding."""
        clauses = self.obligation.clauses[parts.clause]
        weights = weights.double().relu() * (parts.clause != NO_CLAUSE)[:, None, None]
        outputs = state.known[self.graph.output.index].size.reshape(len(parts), 1, -1)
        inputs, direct = self._sizes(state), None
        sizes = clauses.limits.abs() + (clauses.outputs.abs() * outputs).sum(2)
        if clauses.inputs is not None:
            sizes, direct = sizes + (clauses.inputs.abs() * inputs).sum(2), weights @ clauses.inputs
        underflow = TINY * (1 + outputs.sum(2) + inputs.sum(2))
        rounding = state.rounding + gamma(4 * weights.shape[2])
        constant = -(weights @ (clauses.limits + rounding * sizes + TINY)[..., None])[..., 0] - underflow
        return weights @ clauses.outputs, direct, constant

    @staticmethod
    def _sizes(state: State) -> Tensor:
        """At least |x| + |reference| for the exact input: (B, 1, inputs)."""
        low, high = state.region.hull()
        return (torch.maximum(-low, high) + state.known[0].reference.abs()).flatten(1)[:, None]

    def _ends(self, parts: Subproblems, index: int, place: slice) -> Interval:
        shape = self.graph.nodes[index].shape
        return parts.low[:, place].reshape(-1, *shape), parts.high[:, place].reshape(-1, *shape)

    def _ranges(self, state: State) -> Interval:
        boxes = [
            state.region.hull(),
            *((state.known[index].low, state.known[index].high) for index in self.places),
        ]
        low, high = (
            torch.cat([end.reshape(len(end), -1) for end in ends], 1) for ends in zip(*boxes, strict=True)
        )
        return low, high
