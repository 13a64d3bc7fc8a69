"""Searches for CROWN's slopes by gradient ascent on a float32 copy of the checking pass, as α-CROWN does.

With `deep`, the slopes behind the inner ranges are optimised too, and a step costs about one and a half
checking passes. Without it, or where one sample's gradients would not fit in memory, only the margins' own
slopes are, at a small share of that.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State
from certgsvd.core.crown.batching import full_chunk, in_chunks
from certgsvd.core.crown.lines import relu_passes
from certgsvd.core.crown.propagation import Problem, margins_of, propagate
from certgsvd.core.crown.refinement import Refiner
from certgsvd.core.crown.slopes import MARGINS, STEPS, TUNABLE, Slopes
from certgsvd.core.crown.windows import Plan, entries_of, plan_from
from certgsvd.core.graph import ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Shape
from certgsvd.search.crown import refining
from certgsvd.search.crown.estimates import in_float32, margins_at_centres
from certgsvd.vectors import pulled_back

BYTES_PER_SAMPLE = 2**19

FIRST_RATE, LAST_RATE = 0.8, 0.1
BALL_PACE = 0.25
BETAS = (0.7, 0.95)
SHARPNESS = 20.0

# The coefficients that autograd may keep: about 0.7 GB on a CPU.
KEPT_ENTRIES = {"cpu": 3 * 2**23, "cuda": 2**29}

# Without `deep`, the ranges follow the radius once in this many steps.
REFRESH = 8

# The radius follows the slopes, on the assumption that the loss grows with a power of it. The first
# estimate of that power comes from a radius that is larger by this factor.
SECANT = 1.08
STEEPEST = 64.0
# Slopes are ranked by a radius that errs on the low side by this factor in the step.
DOUBT = 4.0


def optimise_slopes(
    problem: Problem,
    specs: Tensor,
    refiner: Refiner,
    *,
    steps: int,
    deep: bool = True,
    grow: bool = False,
    least: Tensor | None = None,
) -> tuple[dict[str, Tensor], Tensor]:
    """Slopes for `margin_bounds`, on the CPU, and the radii (B,) that they are meant for.

    They raise each sample's lowest margin on its region. With `grow` they raise the radius instead, from
    the region's, which must be positive: plain CROWN's is a good start. Margins count from `least` (B, m).
    """
    graph, light = problem.graph, in_float32(problem, specs)[0]
    shapes = slope_shapes(graph, specs.shape[1], problem.region.norm, refiner, deep)
    kept = _kept_entries(graph, specs.shape[1], refiner)
    floors = specs.new_zeros(specs.shape[:2]) if least is None else least

    def run(samples: slice, entries: int) -> list[tuple[dict[str, Tensor], Tensor]]:
        # Only a lack of memory may change the result, not the number of threads.
        room = KEPT_ENTRIES[graph.device.type] * entries // full_chunk(graph)
        fits = deep and kept[True] <= room
        step, found = max(room // kept[fits], 1), []
        for first in range(len(specs))[samples][::step]:
            part = slice(first, min(first + step, samples.stop))
            ascent = _Ascent(light, part, refiner, specs[part].float(), floors[part].float(), entries)
            found.append(ascent.run(ascent.plain(shapes), steps, fits, grow))
        return found

    parts = [part for chunk in in_chunks(graph, len(specs), run) for part in chunk]
    slopes = {key: torch.cat([own[key] for own, _ in parts]) for key in shapes}
    return slopes, torch.cat([radii for _, radii in parts]).double()


def slope_shapes(
    graph: Graph, margins: int, norm: float, refiner: Refiner, deep: bool = True
) -> dict[str, Shape]:
    """Each key's shape for one sample. The margins are served first, and the last layers among them."""

    def sources(plan: Plan) -> list[int]:
        return [i for i in plan.parts if i > plan.horizon and isinstance(graph.nodes[i].op, TUNABLE)]

    shapes: dict[str, Shape] = {}
    room, last = BYTES_PER_SAMPLE, sources(plan_from(graph, graph.output.index))
    slots = max(min(margins, room // max(sum(graph.nodes[index].size for index in last), 1)), 1)
    for source in last:
        if slots * graph.nodes[source].size <= room:
            shapes[f"{MARGINS}/{source}"] = (slots, graph.nodes[source].size)
            room -= slots * graph.nodes[source].size
    plans = _range_plans(graph, refiner) if deep else {}
    pairs = [(target, source) for target, plan in plans.items() for source in sources(plan)]
    slots = room // max(sum(graph.nodes[source].size + 1 for _, source in pairs), 1) // 2 * 2
    for target, source in pairs if slots else ():
        shapes[f"{target}/{source}"] = (min(slots, 2 * graph.nodes[target].size), graph.nodes[source].size)
    if norm == 2:
        shapes |= {f"{key}/ball": (shape[0], 1) for key, shape in shapes.items()}
    return shapes


def _range_plans(graph: Graph, refiner: Refiner) -> dict[int, Plan]:
    groups = refining.row_costs(graph, refiner.lookback)
    return {
        i: refining.typical_plan(graph, i, False, refiner.lookback)
        for i, projections in groups
        if not projections
    }


def _kept_entries(graph: Graph, margins: int, refiner: Refiner) -> dict[bool, int]:
    """The most coefficients that one sample's gradient needs, with and without `deep`."""

    def per_row(plan: Plan) -> int:
        nodes = [(graph.nodes[index], part) for index, part in plan.parts.items()]
        return sum(entries_of(node, part) * copies(node) for node, part in nodes if not node.is_linear)

    def curved(node: Node[Any]) -> bool:
        return isinstance(node.op, ops.Activation) and node.op.kind != "relu"

    def copies(node: Node[Any]) -> int:
        return 6 if curved(node) or not isinstance(node.op, ops.Activation | ops.MaxPool) else 1

    # Intervals keep a few dozen numbers for each entry. A curve keeps its grid, and its tilts in each row.
    own = margins * per_row(plan_from(graph, graph.output.index))
    own += sum(node.size * (512 if curved(node) else 32) for node in graph.nodes)
    inner = sum(2 * graph.nodes[i].size * per_row(plan) for i, plan in _range_plans(graph, refiner).items())
    return {False: own, True: own + inner}


def _encoded(parameters: Tensor) -> Tensor:
    return (parameters.detach() * STEPS).round().to(torch.int8)


def _newton(excess: Tensor, power: Tensor) -> Tensor:
    """The factor on the radius that would take the excess to 0."""
    return (-excess / power).clamp(-1, 1).exp()


class _Ascent:
    """For one chunk of the samples of a float32 problem."""

    def __init__(
        self, light: Problem, samples: slice, refiner: Refiner, specs: Tensor, least: Tensor, entries: int
    ) -> None:
        self.problem, self.specs, self.least, self.entries = light[samples], specs, least, entries
        self.refiner = replace(refiner, for_samples=lambda _: refiner.for_samples(samples))
        self.room = margins_at_centres(self.problem, specs) - least

    def margins(self, state: State) -> Tensor:
        return margins_of(state, self.specs) - self.least

    def state(self, radii: Tensor, tuning: Slopes) -> State:
        problem = replace(self.problem, region=replace(self.problem.region, radii=radii))
        return propagate(problem, slice(None), self.refiner, tuning, self.entries)

    def excess(self, margins: Tensor) -> Tensor:
        """The logarithm of the largest share of a margin that the bound gives up: 0 at the best radius."""
        return (1 - margins.detach() / self.room).amax(1).log().nan_to_num(20.0, 20.0, -20.0)

    @torch.no_grad()
    def plain(self, shapes: dict[str, Shape]) -> dict[str, Tensor]:
        """The parameters that give plain CROWN."""
        state, tuning = self.state(self.problem.region.radii, {}), {}
        for key, shape in shapes.items():
            tuning[key] = self.specs.new_zeros(len(self.specs), *shape)
            node = state.graph.nodes[int(key.split("/")[1])]
            if not key.endswith("/ball") and getattr(node.op, "kind", None) == "relu":
                x = state.known[node.inputs[0]]
                tuning[key] += torch.where(relu_passes(x.low, x.high), 1, -1).reshape(len(x.low), 1, -1)
        return tuning

    @torch.no_grad()
    def power(self) -> Tensor:
        """The power of the radius with which plain CROWN's loss grows."""
        radii = self.problem.region.radii
        near, far = (self.excess(self.margins(self.state(radii * by, {}))) for by in (1.0, SECANT))
        return torch.where(far == near, 4.0, (far - near) / math.log(SECANT)).clamp(1, STEEPEST)

    @torch.enable_grad()
    def run(
        self, tuning: dict[str, Tensor], steps: int, deep: bool, grow: bool
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The best slopes seen, by the radius that they promise if `grow`, else by the lowest margin."""
        aim = radii = self.problem.region.radii
        power, previous = self.power() if grow else torch.ones_like(radii), torch.zeros_like(radii)
        adam = _Adam({key: value for key, value in tuning.items() if deep or key.startswith(MARGINS)})
        best, score = (
            {key: _encoded(value) for key, value in tuning.items()},
            torch.full_like(radii, -math.inf),
        )
        state = self.state(radii, tuning)
        for step in range(steps + 1):
            margins = self.margins(state)
            excess = self.excess(margins)
            found = (
                radii * _newton(excess * DOUBT ** excess.sign(), power) if grow else margins.detach().amin(1)
            )
            better, score = found > score, torch.fmax(found, score)
            aim = torch.where(better & grow, radii * _newton(excess, power), aim)
            best = {
                k: torch.where(per_sample(better, old), _encoded(tuning[k]), old) for k, old in best.items()
            }
            if step == steps or not margins.requires_grad:
                break
            adam.step(
                margins,
                self._weights(margins.detach()),
                FIRST_RATE * (LAST_RATE / FIRST_RATE) ** (step / steps),
            )
            moves = grow and (deep or step % REFRESH == REFRESH // 2)
            if moves:
                # An overshoot shows that the power was too low.
                power = torch.where(excess * previous < 0, 1.4 * power, 0.95 * power).clamp(1, STEEPEST)
                radii, previous = radii * _newton(excess, power), excess
            if moves or deep:
                state = self.state(radii, tuning)
        return {key: value.cpu() for key, value in best.items()}, aim

    def _weights(self, margins: Tensor) -> Tensor:
        """The gradient of a soft minimum of the margins, each sample on its own scale."""
        scale = (self.room - margins).gather(1, margins.argmin(1, keepdim=True))
        return (((-SHARPNESS * margins / scale).softmax(1) + 1e-4) / scale).nan_to_num(0.0, 0.0, 0.0)


class _Adam:
    """Adam within [−1, 1]. torch's own imports its compiler, which takes longer than most searches."""

    def __init__(self, free: dict[str, Tensor]) -> None:
        self.free, self.steps = {key: value.requires_grad_() for key, value in free.items()}, 0
        self.moments = [(torch.zeros_like(value), torch.zeros_like(value)) for value in free.values()]

    def step(self, outputs: Tensor, weights: Tensor, rate: float) -> None:
        gradients = pulled_back(outputs, list(self.free.values()), weights)
        self.steps += 1
        rate *= math.sqrt(1 - BETAS[1] ** self.steps) / (1 - BETAS[0] ** self.steps)
        with torch.no_grad():
            for (key, value), gradient, (mean, square) in zip(
                self.free.items(), gradients, self.moments, strict=True
            ):
                gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
                mean.lerp_(gradient, 1 - BETAS[0])
                square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
                pace = BALL_PACE if key.endswith("/ball") else 1.0
                value.addcdiv_(mean, square.sqrt().add_(1e-20), value=rate * pace)
                value.nan_to_num_(0.0).clamp_(-1, 1)
