"""Raises lower bounds on a batch of subproblems by Adam on their dual parameters, as β-CROWN does. Untrusted.

The backward pass gives the bound. A forward pass along the same lines gives the relaxation's solution, and
with it the gradient. A batch holds, for each subproblem: its rows' ranges `low` and `high`, the tuning `t`, the
multipliers `m`, and either a `clause` with its `weights`, or a `target` row with its `sign`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.slopes import STEPS, TUNABLE
from certgsvd.core.trees.subproblems import Subproblems
from certgsvd.core.trees.tree import Steps
from certgsvd.search.trees.frontier import Batch
from certgsvd.search.trees.relaxed import Linear, Relaxed
from certgsvd.search.trees.stages import K, Rule, rule_of

ENTRY_WORK = 300
STAGE_CALLS, STEP_CALLS = 16, 45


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
        self.step_work = matrices + ENTRY_WORK * self.rows + ENTRY_WORK / 10 * self.inputs
        self.step_calls = STAGE_CALLS * len(self.stages) + STEP_CALLS

    def start(self, count: int) -> Batch:
        low, high = self.low.repeat(count, 1), self.high.repeat(count, 1)
        t = low.new_zeros(count, self.variables - self.inputs)
        return {"low": low, "high": high, "t": t, "m": torch.zeros_like(low)}

    def run(self, batch: Batch, steps: int, pace: float = 1.0) -> Batch:
        """The batch with the best parameters seen, their `bound`, and each row's `scores` and `points`.

        `x` is the relaxation's mean solution.
        """
        rules = [rule_of(self.model, stage, batch["low"], batch["high"]) for stage in self.stages]
        names = ["t", "m", *(["weights"] if "weights" in batch and batch["weights"].shape[1] > 1 else [])]
        now, best = {name: batch[name].clone() for name in names}, {name: batch[name] for name in names}
        moments = {name: (torch.zeros_like(value), torch.zeros_like(value)) for name, value in now.items()}
        # Only the ends that a split has moved take a multiplier: the relaxation implies the others.
        least, most = (
            torch.where(moved | bool(K["allm"]), end, 0.0)
            for moved, end in ((batch["low"] > self.low, -math.inf), (batch["high"] < self.high, math.inf))
        )
        top, means, scale = batch["low"].new_full((len(batch["low"]),), -math.inf), list[Tensor](), None
        for step in range(steps + 1):
            bound, a = self._backward(batch | now, rules)
            better = bound > top
            top, best = (
                top.fmax(bound),
                {name: torch.where(better[:, None], now[name], best[name]) for name in names},
            )
            if step == steps and means:
                break
            values, p, gradients = self._forward(batch | now, rules, a)
            found = [a, values, p]
            means = (
                [old.lerp_(new, max(K["ema"], 1 / (step + 1))) for old, new in zip(means, found, strict=True)]
                if means
                else found
            )
            scale = self._scale(a) if scale is None else scale
            rate = (
                pace
                * K["end"] ** (step / max(steps, 1))
                * math.sqrt(1 - K["b2"] ** (step + 1))
                / (1 - K["b1"] ** (step + 1))
            )
            moves = {}
            for name, (mean, square) in moments.items():
                mean.lerp_(gradients[name], 1 - K["b1"])
                square.mul_(K["b2"]).addcmul_(gradients[name], gradients[name], value=1 - K["b2"])
                moves[name] = (square + 1e-30).rsqrt_().mul_(mean)
            now["t"].add_(moves["t"], alpha=rate * K["lt"]).clamp_(-1, 1)
            now["m"].addcmul_(moves["m"], scale, value=rate * K["lm"]).clamp_(least, most)
            if "weights" in now:
                now["weights"] = F.normalize((now["weights"] + 1e-3) * (moves["weights"] * rate).exp(), p=1)
        a, values, p = means
        scores = [
            rule.scores(a[:, stage.outputs], p[:, stage.rows], values[:, stage.outputs])
            for stage, rule in zip(self.stages, rules, strict=True)
        ]
        found_rows = {"scores": scores, "points": [rule.points() for rule in rules]}
        joined = {name: torch.cat([p[:, :0], *parts], 1) for name, parts in found_rows.items()}
        return batch | best | joined | {"bound": top, "x": values[:, : self.inputs]}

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

    def _backward(self, batch: Batch, rules: list[Rule]) -> tuple[Tensor, Tensor]:
        (a, total), m = self._objective(batch), batch["m"]
        total -= torch.maximum(m * batch["low"], m * batch["high"]).sum(1)
        for stage, rule in zip(self.stages[::-1], rules[::-1], strict=True):
            g, constant = rule.backward(a[:, stage.outputs], batch["t"][:, self._tuned(stage.outputs)])
            g += m[:, stage.rows]
            a[:, stage.inputs.reads].addmm_(g, stage.inputs.matrix)
            total = (total + constant).addmv_(g, stage.inputs.bias)
        lowest, self._x = self._on_region(a[:, : self.inputs])
        return (total + lowest).nan_to_num(-math.inf, -math.inf, -math.inf), a

    def _on_region(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """About the least of g·x on the region, and where that is."""
        if self.radius is None:
            x = g.sign().mul_(self.floor)
            lowest = torch.linalg.vecdot(g, x)
            if K["soft"]:
                x = (
                    (g * (1 / (K["soft"] * (lowest / self.floor.sum())[:, None] + 1e-30)))
                    .clamp_(-1, 1)
                    .mul_(self.floor)
                )
            return lowest, x
        length = g.norm(dim=1, keepdim=True) + 1e-30
        if not self.boxed:
            return -self.radius * length[:, 0], g * (-self.radius / length)
        for _ in range(3):
            x = (g * (-self.radius / length)).clamp_(self.floor, self.ceiling)
            spherical = x * (-length / self.radius)
            length = spherical.norm(dim=1, keepdim=True) + 1e-30
        rest = g - spherical
        return torch.minimum(rest * self.floor, rest * self.ceiling).sum(1) - self.radius * length[:, 0], x

    def _forward(self, batch: Batch, rules: list[Rule], a: Tensor) -> tuple[Tensor, Tensor, Batch]:
        values, p, turns = torch.empty_like(a), torch.empty_like(batch["m"]), torch.empty_like(batch["t"])
        values[:, : self.inputs] = self._x
        for stage, rule in zip(self.stages, rules, strict=True):
            p[:, stage.rows] = own = _applied(stage.inputs, values)
            values[:, stage.outputs], turns[:, self._tuned(stage.outputs)] = rule.forward(own)
        m = batch["m"]
        ends = torch.where(
            m == 0, p.clamp(batch["low"], batch["high"]), torch.where(m > 0, batch["high"], batch["low"])
        )
        gradients = {"t": turns, "m": p - ends}
        if "weights" in batch and batch["weights"].shape[1] > 1:
            outputs, limits, direct = self._clauses(batch)
            rows = (outputs @ _applied(self.last, values)[..., None])[..., 0] - limits
            rows = rows if direct is None else rows + (direct @ self._x[..., None])[..., 0]
            gradients["weights"] = rows - (rows * batch["weights"]).sum(1, keepdim=True)
        return values, p, gradients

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

    def as_proof(self, batch: Batch) -> tuple[Subproblems, Steps]:
        """The batch's subproblems and steps, as the core takes them."""
        base, count = self.model.base, len(batch["low"])
        parts = base[base.root.new_zeros(count)]
        for own, ends, mine in ((parts.low, batch["low"], self.low), (parts.high, batch["high"], self.high)):
            own[:, self.entries] = torch.where(ends != mine, ends.double(), own[:, self.entries])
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
            parts.clause.copy_(batch["clause"])
            weights = batch["weights"]
        else:
            # The side's own end takes the multiplier that makes the target the objective.
            target = self.model.entries[self.target_stage.rows][batch["target"]]
            places, values = (
                torch.cat([places, target[:, None]], 1),
                torch.cat([values, batch["sign"][:, None]], 1),
            )
            weights = m.new_zeros(count, self.model.roots.obligation.clauses.limits.shape[1])
        return parts, Steps(
            batch["node"], False, weights, slopes, (places, values) if places.numel() else None
        )


def _applied(linear: Linear, values: Tensor) -> Tensor:
    return torch.addmm(linear.bias, values[:, linear.reads], linear.matrix.T)
