"""The untrusted search for slopes: Adam on a float32 copy of the checking pass.

Nothing here needs to be right for a bound to hold. With `deep`, the slopes behind the intermediate
ranges are optimised too, and a step costs about one and a half checking passes. Without it, or where
one sample's gradients would not fit in memory, only the margins' own slopes are, at a small share of that.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.backward import State, chunk_of
from certgsvd.core.crown.lines import relu_passes
from certgsvd.core.crown.propagation import Balls, in_chunks, margin_bounds, margins_of, propagate
from certgsvd.core.crown.region import Region
from certgsvd.core.crown.slopes import (
    MARGINS,
    Slopes,
    check_slopes,
    decoded,
    encoded,
    slope_shapes,
    targets_of,
)
from certgsvd.core.crown.windows import Plan, plan_from, range_plan
from certgsvd.core.graph import ops
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.options import Arithmetic

FIRST_RATE, LAST_RATE = 0.8, 0.1
BALL_PACE = 0.25
BETAS = (0.7, 0.95)
SHARPNESS = 20.0

# The coefficients, in chunks of rows, that autograd may keep: about 0.7 GB on a CPU.
KEPT_CHUNKS = 64

# Without `deep`, the ranges follow the radius once in this many steps.
REFRESH = 8

# The radius moves by Newton steps on the assumption that the loss grows with a power of it.
PROBE = 1.08
STEEPEST = 64.0
# Slopes are ranked by a radius that errs on the low side by this factor in the step.
DOUBT = 4.0
CAUTION = 5e-4
CHECKS = 8

# For each sample a radius and its power (B, 2), and the slopes.
Found = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class Task:
    graph: Graph
    region: Region
    specs: Tensor
    arithmetic: Arithmetic
    balls: Balls
    work: float


def optimise_slopes(
    graph: Graph,
    region: Region,
    specs: Tensor,
    *,
    arithmetic: Arithmetic,
    steps: int,
    start: Slopes | None = None,
    balls: Balls | None = None,
    work: float = math.inf,
    deep: bool = True,
) -> dict[str, Tensor]:
    """Slopes for `margin_bounds` that raise each sample's lowest margin. They are on the CPU."""
    return _search(Task(graph, region, specs, arithmetic, balls or {}, work), steps, start, deep, grow=False)[
        1
    ]


def optimise_radii(
    graph: Graph,
    region: Region,
    specs: Tensor,
    *,
    arithmetic: Arithmetic,
    steps: int,
    start: Slopes | None = None,
    balls: Balls | None = None,
    work: float = math.inf,
    deep: bool = True,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Radii (B,) and slopes, searched together from the region's radii, which must be positive.

    At each radius `margin_bounds` has found all margins positive with these slopes; otherwise it is 0.
    Plain CROWN's radius is a good start.
    """
    task = Task(graph, region, specs, arithmetic, balls or {}, work)
    aims, slopes = _search(task, steps, start, deep, grow=True)
    return _checked_radii(task, slopes, *aims.unbind(1)), slopes


def _checked_radii(task: Task, slopes: Slopes, radii: Tensor, power: Tensor) -> Tensor:
    """The largest radii that the checking pass proves, in a few secant steps from the search's."""
    clearance, proved = _clearance(task), torch.zeros_like(radii)
    active, excess, step = clearance.amin(1) > 0, torch.zeros_like(radii), torch.zeros_like(radii)
    for check in range(CHECKS):
        if not len(chosen := active.nonzero()[:, 0]):
            break
        margins = torch.full_like(clearance, -math.inf)
        margins[chosen] = margin_bounds(
            task.graph,
            replace(task.region, radii=radii)[chosen],
            task.specs[chosen],
            arithmetic=task.arithmetic,
            slopes={key: value[chosen.cpu()] for key, value in slopes.items()},
            balls=task.balls,
            work=task.work,
        )
        proved = torch.where(margins.amin(1) > 0, radii.maximum(proved), proved)
        previous, excess = excess, _excess(margins, clearance)
        power = torch.where(step == 0, power, (excess - previous) / step).clamp(1, STEEPEST)
        step = _newton(excess, power) - CAUTION * 2**check
        radii = radii * step.exp()
        active &= proved * math.exp(CAUTION) < radii
    return proved


def _clearance(task: Task) -> Tensor:
    """The margins at the centres."""
    outputs = evaluate(task.graph, task.region.centers)
    return (task.specs.to(outputs) @ outputs[..., None])[..., 0]


def _excess(margins: Tensor, clearance: Tensor) -> Tensor:
    """The logarithm of the largest share of a margin that the bound gives up. At the best radius it is 0."""
    return (1 - margins.detach() / clearance).amax(1).log().nan_to_num(20.0, 20.0, -20.0)


def _newton(excess: Tensor, power: Tensor) -> Tensor:
    """The step in the radius's logarithm that would take the excess to 0."""
    return (-excess / power).clamp(-1, 1)


@torch.no_grad()
def _power(task: Task, clearance: Tensor, entries: int) -> Tensor:
    """The power of the radius with which plain CROWN's loss grows."""
    near, far = (
        _excess(margins_of(_state(task, task.region.radii * factor, {}, entries), task.specs), clearance)
        for factor in (1.0, PROBE)
    )
    return torch.where(far == near, 4.0, (far - near) / math.log(PROBE)).clamp(1, STEEPEST)


def _search(task: Task, steps: int, start: Slopes | None, deep: bool, grow: bool) -> Found:
    graph, light = task.graph, task.graph.to(dtype=torch.float32)
    shapes = slope_shapes(graph, task.specs.shape[1], task.region.norm)
    if start is not None:
        check_slopes(start, shapes, len(task.region))
    kept = _kept_entries(graph, task.specs.shape[1])

    def run(samples: slice, entries: int) -> list[Found]:
        fits = deep and kept[True] <= KEPT_CHUNKS * entries
        step, found = max(KEPT_CHUNKS * entries // kept[fits], 1), []
        for first in range(len(task.region))[samples][::step]:
            part = slice(first, min(first + step, samples.stop))
            region = task.region[part]
            region = replace(region, centers=region.centers.float(), radii=region.radii.float())
            own = replace(task, graph=light, region=region, specs=task.specs[part].to(region.centers))
            tuning = (
                _first_tuning(own, shapes, entries) if start is None else chunk_of(start, part, graph.device)
            )
            tuning = {key: decoded(value, torch.float32) for key, value in tuning.items()}
            found.append(_ascend(own, tuning, steps, entries, fits, grow))
        return found

    parts = [part for chunk in in_chunks(graph, len(task.region), run) for part in chunk]
    aims = torch.cat([aims for aims, _ in parts]).double()
    return aims, {key: torch.cat([slopes[key] for _, slopes in parts]) for key in shapes}


def _kept_entries(graph: Graph, margins: int) -> dict[bool, int]:
    """The most coefficients that one sample's gradient needs, with and without `deep`."""

    def per_row(plan: Plan) -> int:
        windows = plan.windows.items()
        kept = [(graph.nodes[index], window) for index, window in windows if not graph.nodes[index].is_linear]
        return sum((n.size if w is None else w.entries) * copies(n) for n, w in kept)

    def curved(node: Node[Any]) -> bool:
        return isinstance(node.op, ops.Activation) and node.op.kind != "relu"

    def copies(node: Node[Any]) -> int:
        return 6 if curved(node) or not isinstance(node.op, ops.Activation | ops.MaxPool) else 1

    # Intervals keep a few dozen numbers for each entry. A curve keeps its grid, and its tilts in each row.
    own = margins * per_row(plan_from(graph, graph.output.index, one_hot=False))
    own += sum(node.size * (512 if curved(node) else 32) for node in graph.nodes)
    inner = sum(
        2 * graph.nodes[index].size * per_row(range_plan(graph, index, one_hot=True))
        for index in targets_of(graph)
    )
    return {False: own, True: own + inner}


def _first_tuning(task: Task, shapes: dict[str, tuple[int, ...]], entries: int) -> dict[str, Tensor]:
    """The parameters that give plain CROWN."""
    with torch.no_grad():
        known = _state(task, task.region.radii, {}, entries).known
    tuning = {}
    for key, shape in shapes.items():
        tuning[key] = task.specs.new_zeros(len(task.region), *shape)
        if key.endswith("/ball"):
            continue
        node = task.graph.nodes[int(key.split("/")[1])]
        if isinstance(node.op, ops.Activation) and node.op.kind == "relu":
            x = known[node.inputs[0]]
            tuning[key] += torch.where(relu_passes(x.low, x.high), 1, -1).reshape(len(task.region), 1, -1)
    return tuning


def _state(task: Task, radii: Tensor, tuning: Slopes, entries: int) -> State:
    region = replace(task.region, radii=radii)
    return propagate(task.graph, region, tuning, task.balls, task.arithmetic, task.work, entries)


@torch.enable_grad()
def _ascend(task: Task, tuning: dict[str, Tensor], steps: int, entries: int, deep: bool, grow: bool) -> Found:
    """The best slopes seen: by the radius that they promise if `grow`, else by the lowest margin."""
    clearance, radii = _clearance(task), task.region.radii
    power, previous = (
        _power(task, clearance, entries) if grow else torch.ones_like(radii),
        torch.zeros_like(radii),
    )
    adam = _adam({key: value for key, value in tuning.items() if deep or key.startswith(MARGINS)})
    best = {key: encoded(value) for key, value in tuning.items()}
    score, aim = torch.full_like(radii, -math.inf), radii
    state = _state(task, radii, tuning, entries)
    for step in range(steps + 1):
        margins = margins_of(state, task.specs)
        excess = _excess(margins, clearance)
        promised = radii * _newton(excess * DOUBT ** excess.sign(), power).exp()
        found = promised if grow else margins.detach().amin(1)
        better, score = found > score, torch.fmax(found, score)
        aim = torch.where(better, radii * (_newton(excess, power) - CAUTION).exp(), aim)
        best = {
            key: torch.where(per_sample(better, old), encoded(tuning[key]), old) for key, old in best.items()
        }
        if step == steps or not margins.requires_grad:
            break
        _step(adam, margins, clearance, FIRST_RATE * (LAST_RATE / FIRST_RATE) ** (step / steps))
        moves = grow and (deep or step % REFRESH == REFRESH // 2)
        if moves:
            # An overshoot shows that the power was too low.
            power = torch.where(excess * previous < 0, power * 1.4, power * 0.95).clamp(1, STEEPEST)
            radii, previous = radii * _newton(excess, power).exp(), excess
        if moves or deep:
            state = _state(task, radii, tuning, entries)
    return torch.stack([aim, power], 1), {key: value.cpu() for key, value in best.items()}


def _adam(free: dict[str, Tensor]) -> torch.optim.Adam:
    groups = [
        {
            "params": [v.requires_grad_() for key, v in free.items() if key.endswith("/ball") == ball],
            "pace": pace,
        }
        for ball, pace in ((False, 1.0), (True, BALL_PACE))
    ]
    return torch.optim.Adam(groups, betas=BETAS, eps=1e-20, fused=True)


def _step(adam: torch.optim.Adam, margins: Tensor, clearance: Tensor, rate: float) -> None:
    """One step up a soft minimum of the margins, each sample on its own scale."""
    seen, free = margins.detach(), [value for group in adam.param_groups for value in group["params"]]
    scale = (clearance - seen).gather(1, seen.argmin(1, keepdim=True))
    weights = ((-SHARPNESS * seen / scale).softmax(1) + 1e-4) / scale
    adam.zero_grad()
    margins.backward(-weights.nan_to_num(0.0, 0.0, 0.0), inputs=free)
    with torch.no_grad():
        for value in free:
            if value.grad is not None:
                value.grad.nan_to_num_(0.0, 0.0, 0.0)
        for group in adam.param_groups:
            group["lr"] = rate * group["pace"]
        adam.step()
        for value in free:
            value.nan_to_num_(0.0).clamp_(-1, 1)
