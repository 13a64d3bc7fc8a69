"""Raises lower bounds on a batch of subproblems by Adam on their dual parameters, as β-CROWN does. Untrusted.

The backward pass gives the bound. A forward pass along the same lines gives the relaxation's solution, and
with it the gradient. A batch holds, for each subproblem: its rows' ranges `low` and `high`, the tuning `t`,
the multipliers `m`, and either a `clause` with its `weights`, or a `target` row with its `sign`.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.slopes import STEPS, TUNABLE
from certgsvd.core.graph.ops import Activation
from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.core.trees.tree import Steps
from certgsvd.search.trees.frontier import Batch
from certgsvd.search.trees.relaxed import Linear, Relaxed
from certgsvd.search.trees.stages import Rule, rule_of

# What a step costs for each row, in multiply-adds; and its tensor operations, for each stage and besides.
ROW_WORK, STAGE_CALLS, STEP_CALLS = 300, 16, 45
# What a step costs more for each output of a stage that is no ReLU.
CURVE_WORK = 1000
# Adam's first steps in a tuning, and in a multiplier over its stage's coefficients. They shrink by SLOWING.
TUNING_RATE, MULTIPLIER_RATE, SLOWING = 0.6, 0.8, 0.3
BETAS = (0.6, 0.9)
# The least weight of a step in the mean solution.
FORGETTING = 0.25
# A batch has at least so many subproblems, unless their variables would pass so many entries.
LEAST_BATCH, MOST_ENTRIES = 128, {"cpu": 2**20, "cuda": 2**25}
LEAST_PACE = 0.01


class Ascent:
    """On the model's first stages up to `depth`, or on all and the output."""

    def __init__(self, model: Relaxed, depth: int | None = None) -> None:
        self.model, self.stages = model, model.stages[:depth]
        self.last = model.output if depth is None else model.stages[depth].inputs
        self.target_stage = None if depth is None else model.stages[depth]
        self.inputs = len(model.free)
        self.rows = self.stages[-1].rows.stop if self.stages else 0
        self.variables = self.stages[-1].outputs.stop if self.stages else self.inputs
        self.entries, base, free = model.entries[: self.rows], model.base, model.free
        self.low, self.high = base.low[:, self.entries].float(), base.high[:, self.entries].float()
        self.floor, self.ceiling = (
            (end[0, free] - model.reference[free]).float() for end in (base.low, base.high)
        )
        region = model.roots.problem.region
        self.radius = float(region.radii[base.root]) if region.norm == 2 else None
        self.boxed = region.has_box
        matrices = sum(stage.inputs.matrix.numel() for stage in self.stages) + self.last.matrix.numel()
        self.step_work = matrices + ROW_WORK * self.rows + ROW_WORK / 10 * self.inputs
        self.step_work += CURVE_WORK * sum(
            len(s.kept) for s in self.stages if getattr(s.node.op, "kind", "") != "relu"
        )
        self.step_calls = STAGE_CALLS * len(self.stages) + STEP_CALLS

    def start(self, count: int) -> Batch:
        low, high = self.low.repeat(count, 1), self.high.repeat(count, 1)
        t = low.new_zeros(count, self.variables - self.inputs)
        return {
            "low": low,
            "high": high,
            "t": t,
            "m": torch.zeros_like(low),
            "base": self.entries.new_zeros(count),
            "pace": low.new_ones(count),
        }

    def batch_size(self, call_work: float) -> int:
        """Large enough that the arithmetic outweighs the calls."""
        wanted = max(int(4 * self.step_calls * call_work / (self.step_work + 1)), LEAST_BATCH)
        return max(min(wanted, MOST_ENTRIES[self.low.device.type] // (self.variables + self.rows + 1)), 2)

    def run(self, batch: Batch, steps: int) -> Batch:
        """The batch with the best parameters seen, their `bound`, and each row's `scores` and `points`.

        `x` is the relaxation's mean solution.
        """
        rules = [rule_of(self.model, stage, batch["low"], batch["high"]) for stage in self.stages]
        best = {name: batch[name] for name in ("t", "m", *(["weights"] if _weighs(batch) else []))}
        adam = _Adam(best, batch["low"] > self.low, batch["high"] < self.high)
        top, means = batch["low"].new_full((len(batch["low"]),), -math.inf), list[Tensor]()
        for step in range(steps + 1):
            bound, a, x = self._backward(batch | adam.now, rules)
            best = {
                name: torch.where((bound > top)[:, None], adam.now[name], old) for name, old in best.items()
            }
            top = top.fmax(bound)
            if step == steps and means:
                break
            values, p, gradients = self._forward(batch | adam.now, rules, x)
            if step:
                for mean, new in zip(means, (a, values, p), strict=True):
                    mean.lerp_(new, max(FORGETTING, 1 / (step + 1)))
            else:
                means, scale = (
                    [a, values, p],
                    self._scale(a) * batch["pace"][:, None].where(batch["m"] != 0, 1),
                )
                first = bound
            adam.step(gradients, scale, SLOWING ** (step / max(steps, 1)))
        # Where no step helped, the multipliers overshot. The halves of such a subproblem take smaller steps.
        best["pace"] = (batch["pace"] * torch.where(top > first, 2.0, 0.5)).clamp(LEAST_PACE, 1)
        a, values, p = means
        scores = [
            rule.scores(a[:, rule.stage.outputs], p[:, rule.stage.rows], values[:, rule.stage.outputs])
            for rule in rules
        ]
        scores, points = ([p[:, :0], *parts] for parts in (scores, [rule.points() for rule in rules]))
        found = {"scores": torch.cat(scores, 1), "points": torch.cat(points, 1)}
        return batch | best | found | {"bound": top, "x": values[:, : self.inputs]}

    @property
    def is_polyhedral(self) -> bool:
        """Whether a subproblem that cannot be split is a linear program."""
        return self.radius is None and all(isinstance(stage.node.op, Activation) for stage in self.stages)

    def affine_rows(self, one: Batch) -> tuple[Tensor, Tensor]:
        """For such a subproblem, its clause's rows less their limits, and its stages' rows.

        Each has its coefficients on the free inputs, and then its constant.
        """
        rules = [rule_of(self.model, stage, one["low"], one["high"]) for stage in self.stages]
        self._backward(one, rules)
        x = torch.eye(self.inputs + 1, self.inputs, dtype=torch.float32, device=self.low.device)
        values, p, _ = self._solution(rules, x)
        clause, rows = (torch.cat([at[:-1] - at[-1], at[-1:]]).T for at in (self._missed(one, values), p))
        return clause, rows

    def _objective(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Its coefficients on the variables, and its constant."""
        last, a = self.last, batch["low"].new_zeros(len(batch["low"]), self.variables)
        if "target" in batch:
            a[:, last.reads] = last.matrix[batch["target"]] * batch["sign"][:, None]
            return a, last.bias[batch["target"]] * batch["sign"]
        outputs, limits, direct = self._clauses(batch)
        weights = batch["weights"][:, None]
        specs = (weights @ outputs)[:, 0]
        a[:, last.reads] = specs @ last.matrix
        if direct is not None:
            a[:, : self.inputs] += (weights @ direct)[:, 0]
        return a, specs @ last.bias - (batch["weights"] * limits).sum(1)

    def _clauses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        own = self.model.roots.obligation.clauses[batch["clause"]]
        if own.inputs is None:
            return own.outputs.float(), own.limits.float(), None
        limits = own.limits - own.inputs @ self.model.reference
        return own.outputs.float(), limits.float(), own.inputs[..., self.model.free].float()

    def _backward(self, batch: Batch, rules: list[Rule]) -> tuple[Tensor, Tensor, Tensor]:
        """The bounds, the coefficients on the variables, and the inputs at which the bounds are attained."""
        (a, total), m = self._objective(batch), batch["m"]
        total -= torch.maximum(m * batch["low"], m * batch["high"]).sum(1)
        for stage, rule in zip(self.stages[::-1], rules[::-1], strict=True):
            g, constant = rule.backward(a[:, stage.outputs], batch["t"][:, self._tuned(stage.outputs)])
            g += m[:, stage.rows]
            a[:, stage.inputs.reads].addmm_(g, stage.inputs.matrix)
            total = (total + constant).addmv_(g, stage.inputs.bias)
        lowest, x = self._on_region(a[:, : self.inputs])
        return (total + lowest).nan_to_num(-math.inf, -math.inf, -math.inf), a, x

    def _on_region(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """About the least of g·x on the region, and where that is."""
        if self.radius is None:
            x = g.sign().mul_(self.floor)
            return torch.linalg.vecdot(g, x), x
        length = g.norm(dim=1, keepdim=True) + 1e-30
        if not self.boxed:
            return -self.radius * length[:, 0], g * (-self.radius / length)
        for _ in range(3):
            x = (g * (-self.radius / length)).clamp_(self.floor, self.ceiling)
            spherical = x * (-length / self.radius)
            length = spherical.norm(dim=1, keepdim=True) + 1e-30
        rest = g - spherical
        return torch.minimum(rest * self.floor, rest * self.ceiling).sum(1) - self.radius * length[:, 0], x

    def _forward(self, batch: Batch, rules: list[Rule], x: Tensor) -> tuple[Tensor, Tensor, Batch]:
        """The relaxation's variables and rows, and the gradients."""
        (values, p, turns), m = self._solution(rules, x), batch["m"]
        ends = torch.where(m > 0, batch["high"], batch["low"])
        gradients = {"t": turns, "m": p - torch.where(m == 0, p.clamp(batch["low"], batch["high"]), ends)}
        if _weighs(batch):
            missed = self._missed(batch, values)
            gradients["weights"] = missed - (missed * batch["weights"]).sum(1, keepdim=True)
        return values, p, gradients

    def _solution(self, rules: list[Rule], x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values, p, turns = (
            x.new_empty(len(x), n) for n in (self.variables, self.rows, self.variables - self.inputs)
        )
        values[:, : self.inputs] = x
        for stage, rule in zip(self.stages, rules, strict=True):
            p[:, stage.rows] = own = _applied(stage.inputs, values)
            values[:, stage.outputs], turns[:, self._tuned(stage.outputs)] = rule.forward(own)
        return values, p, turns

    def _missed(self, batch: Batch, values: Tensor) -> Tensor:
        """Each row of the clause less its limit."""
        outputs, limits, direct = self._clauses(batch)
        rows = (outputs @ _applied(self.last, values)[..., None])[..., 0] - limits
        return rows if direct is None else rows + (direct @ values[:, : self.inputs, None])[..., 0]

    def _scale(self, a: Tensor) -> Tensor:
        """A typical coefficient in each row's stage, which sets the pace of its multiplier."""
        sizes = [
            a[:, s.outputs].square().mean(1, keepdim=True).sqrt().expand(-1, len(s.inputs.bias))
            for s in self.stages
        ]
        return torch.cat([a[:, :0], *sizes], 1)

    def _tuned(self, outputs: slice) -> slice:
        return slice(outputs.start - self.inputs, outputs.stop - self.inputs)

    def split(self, batch: Batch, rows: Tensor, points: Tensor) -> Batch:
        """The halves (2B) above the points of those rows, and then the halves below."""
        chosen, both = (
            self.entries == self.entries[rows, None],
            {key: torch.cat([v, v]) for key, v in batch.items()},
        )
        both["low"][: len(rows)] = torch.where(chosen, points[:, None], batch["low"])
        both["high"][len(rows) :] = torch.where(chosen, points[:, None], batch["high"])
        return both

    def subproblems(self, batch: Batch, bases: Subproblems) -> Subproblems:
        """For the core: each row's `base` among those, with the ends that splits have moved."""
        parts = bases[batch["base"]]
        for own, ends in ((parts.low, batch["low"]), (parts.high, batch["high"])):
            exact = own[:, self.entries]
            own[:, self.entries] = torch.where(ends != exact.float(), ends.double(), exact)
        return replace(parts, clause=batch.get("clause", parts.clause))

    def steps(self, batch: Batch) -> Steps:
        rounded = (batch["t"] * STEPS).round().to(torch.int8)
        slopes = {
            stage.node.index: (stage.node.size, stage.kept, rounded[:, self._tuned(stage.outputs)])
            for stage in self.stages
            if isinstance(stage.node.op, TUNABLE)
        }
        m = batch["m"].nan_to_num(0, 0, 0)
        places = m.abs().topk(int((m != 0).sum(1).max())).indices
        places, values = self.entries[places], m.gather(1, places)
        if self.target_stage is None:
            weights = batch["weights"]
        else:
            # The side's own end takes the multiplier that makes the target the objective.
            target = self.model.entries[self.target_stage.rows][batch["target"]]
            places, values = (
                torch.cat([places, target[:, None]], 1),
                torch.cat([values, batch["sign"][:, None]], 1),
            )
            weights = m.new_zeros(len(m), self.model.roots.obligation.clauses.limits.shape[1])
        return Steps(batch["node"], False, weights, slopes, (places, values) if places.numel() else None)


class _Adam:
    """Only ends that a split has `raised` or `lowered` take a multiplier: the lines imply the others."""

    def __init__(self, start: Batch, raised: Tensor, lowered: Tensor) -> None:
        self.now, self.steps = {name: value.clone() for name, value in start.items()}, 0
        self.moments = {
            name: (torch.zeros_like(value), torch.zeros_like(value)) for name, value in start.items()
        }
        self.least, self.most = (
            torch.zeros_like(start["m"]).masked_fill_(*end)
            for end in ((raised, -math.inf), (lowered, math.inf))
        )

    def step(self, gradients: Batch, scale: Tensor, rate: float) -> None:
        self.steps, now, moves = self.steps + 1, self.now, {}
        rate *= math.sqrt(1 - BETAS[1] ** self.steps) / (1 - BETAS[0] ** self.steps)
        for name, (mean, square) in self.moments.items():
            mean.lerp_(gradients[name], 1 - BETAS[0])
            square.mul_(BETAS[1]).addcmul_(gradients[name], gradients[name], value=1 - BETAS[1])
            moves[name] = (square + 1e-30).rsqrt_().mul_(mean)
        now["t"].add_(moves["t"], alpha=rate * TUNING_RATE).clamp_(-1, 1)
        now["m"].addcmul_(moves["m"], scale, value=rate * MULTIPLIER_RATE).clamp_(self.least, self.most)
        if "weights" in now:
            now["weights"] = F.normalize((now["weights"] + 1e-3) * (moves["weights"] * rate).exp(), p=1)


def _weighs(batch: Batch) -> bool:
    return "weights" in batch and batch["weights"].shape[1] > 1


def _applied(linear: Linear, values: Tensor) -> Tensor:
    return torch.addmm(linear.bias, values[:, linear.reads], linear.matrix.T)
