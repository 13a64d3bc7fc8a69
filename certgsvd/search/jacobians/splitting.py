"""Best-first splitting of a domain: the piece with the worst bound on the Jacobian is halved."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from certgsvd.core.jacobians.bounds import axes_of
from certgsvd.core.jacobians.check import BASED, BASES, SEGMENTS, TRANSPOSED, Measure
from certgsvd.core.jacobians.secants import System
from certgsvd.core.jacobians.unbounded import UnboundedRoots
from certgsvd.core.trees.check import bounded
from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.core.trees.tree import Steps, Tree
from certgsvd.search.cost import pass_cost
from certgsvd.search.crown import refining
from certgsvd.search.crown.recording import Recording
from certgsvd.search.jacobians import branching, costs, polytopes, unbounded
from certgsvd.search.trees import programs
from certgsvd.search.trees.builder import Builder, halves
from certgsvd.search.trees.frontier import Batch, Frontier, joined, rows_in
from certgsvd.search.trees.inputs import CALLS, parts_of, pass_work
from certgsvd.search.trees.run import CALL_WORK, Limits

TASK = "Splitting the domain"
# A program costs so many multiply-adds for each of its coefficients.
PROGRAM_COST = 4000
# No program is solved for more free inputs. On all of Rⁿ they are solved one by one, and so many in a step.
MOST_PROGRAM_INPUTS, MOST_PROGRAMS = 64, 16
# A piece with nothing left to split is halved along an input so many times.
RETRIES = 3
# The first points are corners of the box for about so many neurons.
MOST_CORNERS = 64
# A batch takes about so many times the cost of its calls.
BATCH_CALLS = 4


class Splitting:
    """Bounds some *quantities*, the columns of `Measure.bounds`, from above.

    The caller keeps `enough` and `units`, each (quantities,), up to date. A piece whose bounds are all at
    most `enough` is left alone. Of the others, that goes first which exceeds it by the most `units`.
    """

    def __init__(self, measure: Measure, limits: Limits, enough: Tensor, units: Tensor) -> None:
        self.measure, self.limits, self.enough, self.units = measure, limits, enough, units
        graph, self.free = measure.graph, measure.free
        recording, root = Recording(graph, refining.within_budget(graph)), self.free.new_zeros(1)
        self.roots = measure.roots(root, recording.refiner)
        self.builder = Builder(root, recording.marks, self.roots.lookback)
        self.brancher, self.pass_work = branching.Brancher(measure, self.roots), pass_cost(graph)
        self.overhead = 2 * CALLS * len(graph.nodes) * CALL_WORK[graph.device.type]
        self.work, self.each, self._at_once = 0.0, math.inf, 1
        self._finished, self._bases = torch.full_like(enough, -math.inf), list[Batch]()
        whole = self.roots.whole()
        moved = torch.zeros_like(whole.low, dtype=torch.bool)[:, None].repeat(1, 2, 1)
        own = {"node": self.builder.rests(root), "depth": root, "moved": moved, "retries": root}
        system = measure.system(whole)
        self._points = [torch.cat([_middles(whole), self._corners(whole, system)])]
        self.frontier = Frontier(vars(whole) | own | self._judged(whole, system), limits.memory)

    @property
    def bounds(self) -> Tensor:
        """The largest over all pieces."""
        return torch.cat([self._finished[None], self.frontier.column("bounds")]).amax(0)

    @property
    def going(self) -> bool:
        """Whether a piece is left that splitting may help, with memory to do so."""
        return len(self.frontier) > 0 and not self.frontier.full and self.builder.bytes < self.limits.memory

    def step(self) -> None:
        """Split the worst pieces."""
        most = max(int(BATCH_CALLS * self.overhead / self.each / 2), 1)
        batch = self._unfinished(self.frontier.take(most))
        if isinstance(self.roots, UnboundedRoots) and len(batch["node"]):
            batch = self._after_programs(self.roots, batch)
        if not (count := len(batch["node"])):
            return
        before, batch = self.work, self._split(batch)
        batch["point"] = _middles(parts_of(batch))
        if len(batch["node"]) and self.measure.domain.is_bounded:
            batch = self._narrowed(batch)
        if len(batch["node"]):
            batch = self._bounded(batch)
            points = batch.pop("point")[batch["priority"].argsort()]
            self._points += [points] * self.measure.domain.is_bounded
            self.frontier.put(self._unfinished(batch))
        self.each, self.work = (self.work - before) / count / 2 + 1, self.work + self.overhead

    def take_points(self) -> Tensor:
        """Inputs (K, inputs) within the pieces that are new since the last call, the worst first."""
        points, self._points = torch.cat(self._points[::-1]), [self._points[0][:0]]
        return points

    def tree(self) -> Tree:
        tree = dict(self.builder.tree(self.free[:0]))
        tree[TRANSPOSED] = torch.tensor([self.measure.transposed], dtype=torch.int32)
        tree[SEGMENTS] = torch.tensor([self.measure.segments], dtype=torch.int32)
        if self.measure.norm == 2 and self.measure.directions > 1:
            leaves = joined([*self._bases, {key: self.frontier.column(key) for key in ("node", "basis")}])
            tree |= {BASED: leaves["node"].int().cpu(), BASES: leaves["basis"].cpu()}
        return tree

    def _corners(self, whole: Subproblems, system: System) -> Tensor:
        """Those of the box at which some neurons go furthest. Among many inputs, no random point does."""
        low, high = (end[:, : whole.normal.shape[1]].nan_to_num(0, 0, 0) for end in (whole.low, whole.high))
        gradients = self.brancher.gradients(system)[0, :: system.symbols // MOST_CORNERS + 1]
        rising = low.new_zeros(len(gradients), low.shape[1]).index_copy(1, self.free, gradients) > 0
        return torch.stack([high.where(rising, low), low.where(rising, high)], 1).flatten(0, 1)

    def _unfinished(self, batch: Batch) -> Batch:
        """Those that are to be split. The others stay leaves."""
        # Nothing is gained below the bound of a piece that cannot be split.
        wanted = (batch["bounds"] > self.enough.maximum(self._finished)).any(1) & (
            batch["retries"] <= RETRIES
        )
        awaits_program = batch["moved"].flatten(1).any(1) & (not self.measure.domain.is_bounded)
        wanted &= (batch["entry"] >= 0) | awaits_program
        self._finished = torch.cat([self._finished[None], batch["bounds"][~wanted]]).amax(0)
        self._bases.append({key: batch[key][~wanted] for key in ("node", "basis")})
        return rows_in(batch, wanted)

    def _split(self, batch: Batch) -> Batch:
        entries, values, count = batch["entry"], batch["value"], len(batch["node"])
        parts = self.roots.clipped(halves(parts_of(batch), entries, values))
        moved, rows = batch["moved"].repeat(2, 1, 1), torch.arange(2 * count, device=entries.device)
        moved[rows, (rows < count).long(), entries.repeat(2)] = entries.repeat(2) >= parts.normal.shape[1]
        own = {"node": self.builder.split(batch["node"], entries, values), "moved": moved}
        own |= {"depth": batch["depth"].repeat(2) + 1, "retries": batch["retries"].repeat(2)}
        return rows_in(vars(parts) | own, ~parts.empty)

    def _narrowed(self, batch: Batch) -> Batch:
        """Less the empty ones, and each with a pass of its own."""
        constrained = batch["moved"].flatten(1).any(1) & (len(self.free) <= MOST_PROGRAM_INPUTS)
        if constrained.any():
            batch = joined([rows_in(batch, ~constrained), self._cut(rows_in(batch, constrained))])
        if not len(batch["node"]):
            return batch
        parts, state = self.roots.refined(parts_of(batch))
        self.builder.record(self._steps(batch["node"], True, None))
        self.work += len(parts) * pass_work(self.roots, state)
        parts = replace(parts, normal=0 * parts.normal, level=0 * parts.level)
        return rows_in(batch | vars(parts), ~parts.empty)

    def _cut(self, batch: Batch) -> Batch:
        """Each subproblem within the cut that its splits give, at a new node."""
        multipliers, points = polytopes.survey(self.roots, parts_of(batch), batch["moved"], self.free)
        parts, closed = self._weighed(batch, multipliers)
        parts, rows = self.roots.clipped(parts), int(batch["moved"].sum())
        self.work += (2 * rows + 20 * len(parts)) * self.pass_work
        self.work += PROGRAM_COST * len(self.free) * (rows + 2 * len(self.free) * len(parts))
        found = {"node": self.builder.rests(batch["node"]), "point": points}
        return rows_in(batch | vars(parts) | found, ~(parts.empty | closed))

    def _after_programs(self, roots: UnboundedRoots, batch: Batch) -> Batch:
        """Those to split, on all of Rⁿ. Of the others the worst are proved empty, or else stay leaves."""
        stuck = (batch["entry"] < 0).nonzero()[:, 0]
        tried, waiting = stuck[:MOST_PROGRAMS], stuck[MOST_PROGRAMS:]
        if len(waiting):
            self.frontier.put(rows_in(batch, waiting))
        if len(tried):
            own = rows_in(batch, tried)
            parts, moved = parts_of(own), own["moved"]
            found = [unbounded.separating(roots, parts[i : i + 1], moved[i]) for i in range(len(parts))]
            own["retries"] += RETRIES + 1
            self._unfinished(rows_in(own, ~self._weighed(own, torch.stack(found))[1]))
            self.work += len(tried) * (programs.START_WORK + self.overhead / 8)
        shown = rows_in(batch, torch.cat([tried, (batch["entry"] >= 0).nonzero()[:MOST_PROGRAMS, 0]]))
        if len(self.free) <= MOST_PROGRAM_INPUTS and shown["moved"].any():
            self._points.append(unbounded.inner_points(self.measure, parts_of(shown), shown["moved"]))
            self.work += self.overhead
        return rows_in(batch, batch["entry"] >= 0)

    def _weighed(self, batch: Batch, multipliers: Tensor) -> tuple[Subproblems, Tensor]:
        """Record a step with those multipliers. Returns the subproblems after it, and which it closes."""
        places = multipliers.abs().topk(max(int((multipliers != 0).sum(1).max()), 1)).indices
        steps = self._steps(batch["node"], False, (places, multipliers.gather(1, places).float()))
        self.builder.record(steps)
        parts, bounds = bounded(self.roots, parts_of(batch), steps, slice(None))
        return parts, bounds > 0

    @staticmethod
    def _steps(nodes: Tensor, refines: bool, multipliers: tuple[Tensor, Tensor] | None) -> Steps:
        return Steps(nodes, refines, nodes.new_zeros(len(nodes), 1, dtype=torch.float32), {}, multipliers)

    def _bounded(self, batch: Batch) -> Batch:
        """With the `bounds` of each, its `basis` and `priority`, and the `entry` and `value` of its split."""
        parts, found, done = parts_of(batch), [], 0
        while done < len(parts):
            own = parts[done : done + self._at_once]
            system, done = self.measure.system(own), done + len(own)
            self._at_once = self.measure.at_once(system)
            found.append(self._judged(own, system))
        batch = batch | joined(found)
        if self.measure.domain.is_bounded:
            # Its program was solved before its last pass, so a piece may be empty and not yet proved so.
            again = (batch["entry"] < 0) & batch["moved"].flatten(1).any(1)
            entries = self.free[(parts.high - parts.low)[:, self.free].argmax(1)]
            values = _middles(parts).gather(1, entries[:, None])[:, 0]
            batch |= {
                "entry": entries.where(again, batch["entry"]),
                "value": values.where(again, batch["value"]),
            }
            batch["retries"] = batch["retries"] + again
        return batch

    def _judged(self, parts: Subproblems, system: System) -> Batch:
        self.work += len(parts) * costs.piece_work(self.measure, system.symbols) + self.overhead / 8
        bases = axes_of(system).float()
        if self.measure.norm == 2 and system.inputs > 1:
            bases = branching.singular_vectors(system.central).float()
        bounds = self.measure.bounds(parts, system, bases.double())
        excess, worst = ((bounds - self.enough) / self.units).nan_to_num(-math.inf).max(1)
        entries, values = self.brancher.choose(parts, system, bases, worst)
        kept = bases if self.measure.norm == 2 else bases[:, :0]
        return {"bounds": bounds, "basis": kept, "priority": -excess, "entry": entries, "value": values}


def _middles(parts: Subproblems) -> Tensor:
    return (parts.low / 2 + parts.high / 2)[:, : parts.normal.shape[1]].nan_to_num(0, 0, 0)
