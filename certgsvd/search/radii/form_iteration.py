"""The search for the slopes and the scale of `core.radii.form`: a damped fixed-point iteration. Untrusted.

For a fixed form, the best radius is the optimum of a convex program. Its optimality conditions alternate:
the coefficients of a backward pass place the reference, and the reference gives each neuron its slope. The
scale t moves until the reference's margin is 0. Each row is one sample and one rival, in float32.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certgsvd.core.crown.slopes import STEPS
from certgsvd.core.forms.curves import least_cost
from certgsvd.core.forms.form import Term, from_windows, operand
from certgsvd.core.graph import linear, ops
from certgsvd.core.graph.activations import SMOOTH, activate
from certgsvd.core.graph.batches import per_sample
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Node, rule_for, walk_to_output
from certgsvd.core.radii.query import Query
from certgsvd.search.ellipsoids.ascent import backward
from certgsvd.vectors import pulled_back

# The share of the way to its new value that a quantity goes in one step.
DAMPING, KINK_DAMPING, SCALE_DAMPING = 0.5, 0.4, 0.25
# At a kink the slope is a multiplier. Its proximal step is relative to a neuron's typical move.
PROXIMAL = 0.5
SHARES = (0.0, 0.5, 0.8, 1.0)

State = dict[str, Tensor]


@dataclass
class Rule:
    """How one nonlinear node takes part. Its `state` has one row for each row of the iteration."""

    node: Node[Any]
    term: Term
    state: State

    def forward(self, p: Tensor, half: Tensor) -> Tensor:
        """The node's reference, where `half` is 1/(2t)."""
        raise NotImplementedError

    def backward(self, a: Tensor, half: Tensor, radius: Tensor, final: bool) -> Tensor:
        """Update the slopes, and move the coefficients by them. `final` rounds them as they are stored."""
        raise NotImplementedError

    def decisions(self) -> State:
        raise NotImplementedError

    def used(self, half: Tensor) -> Tensor:
        """The node's part of the squared radius, for each entry."""
        raise NotImplementedError


class Curve(Rule):
    """Any activation. Its reference lies a chosen share of the way from the curve to the sector's edge."""

    def lever(self, half: Tensor) -> Tensor:
        return (self.state["a"] * (self.term.radius * self.term.limit)).mul_(
            per_sample(half, self.state["a"])
        )

    def forward(self, p: Tensor, half: Tensor) -> Tensor:
        state = self.state
        if "a" not in state:
            state |= {key: torch.zeros_like(p) for key in ("a", "tau", "share")} | {"origin": p}
        lever = self.lever(half).mul_(state["share"])
        step = lever * state["tau"]
        state["p"], state["anchor"] = p, p + step
        return activate(self.node.op, state["anchor"]) - self.term.center * step - self.term.radius * lever

    def backward(self, a: Tensor, half: Tensor, radius: Tensor, final: bool) -> Tensor:
        state, op, term = self.state, self.node.op, self.term
        fresh = "slopes" not in state
        state["a"] = a if fresh else state["a"].lerp(a, DAMPING)
        # A secant spreads a kink over the moves that the iteration makes. A smooth curve needs no more.
        width = 0.01 if op.kind in SMOOTH else (self.typical_move(radius) + self.lever(half).abs()) / 4
        rise = activate(op, state["anchor"] + width) - activate(op, state["anchor"] - width)
        wanted = ((rise / (2 * width) - term.center) / term.radius).nan_to_num_(0).clamp_(-1, 1)
        state["tau"] = wanted if fresh else state["tau"].lerp(wanted, DAMPING)
        return self.moved(a, state["tau"], final)

    def moved(self, a: Tensor, tau: Tensor, final: bool) -> Tensor:
        self.state["slopes"] = tau = (tau * STEPS).round_().div_(STEPS) if final else tau
        return torch.addcmul(self.term.center, self.term.radius, tau).mul_(a)

    def typical_move(self, radius: Tensor) -> Tensor:
        return (self.term.limit / self.node.size).sqrt() * per_sample(PROXIMAL * radius, self.state["a"])

    def choose_shares(self, half: Tensor, reach: Tensor) -> None:
        """For each neuron, the share that costs least. `reach` is how far the input can move."""
        state, lever, term = self.state, self.lever(half), self.term
        a, tau, side = state["a"], state["slopes"], per_sample(reach, lever)
        weight, box = a / (2 * term.radius * lever), (state["origin"] - side, state["origin"] + side)
        costs = []
        for share in SHARES:
            anchor = state["p"] + share * tau * lever
            costs.append((1 - tau.square()) * (a * lever) * (term.radius * share**2 / 2))
            if share < 1:
                costs[-1] -= least_cost(self.node.op, term, a * (1 - share), tau, weight, anchor, box)
        state["share"] = a.new_tensor(SHARES)[torch.stack(costs).nan_to_num(math.inf).min(0).indices]

    def shares(self) -> Tensor:
        return self.state["share"]

    def decisions(self) -> State:
        stored = {"slopes": self.state["slopes"], "shares": self.shares()}
        return {key: (value * STEPS).round().to(torch.int8) for key, value in stored.items()}

    def used(self, half: Tensor) -> Tensor:
        share = self.shares()
        return (
            (1 - self.state["slopes"].square())
            * share
            * (2 - share)
            * self.lever(half) ** 2
            / self.term.limit
        )


class Kink(Curve):
    """A convex kink at 0 between the sector's two slopes, as in a ReLU. Its reference has a closed form."""

    @staticmethod
    def fits(node: Node[Any], term: Term) -> bool:
        if getattr(node.op, "kind", None) not in ("relu", "leaky_relu"):
            return False
        leak = node.op.parameters[0] if node.op.parameters else 0
        gaps = (term.center + term.radius - 1).abs() + (term.center - term.radius - leak).abs()
        return bool((gaps < 1e-6).all())

    def forward(self, p: Tensor, half: Tensor) -> Tensor:
        self.state["p"] = p
        if "a" not in self.state:
            self.state["tau"] = p.sign()
            return activate(self.node.op, p)
        height = torch.maximum(self.lever(-half), p.abs())
        return height.mul_(self.term.radius).addcmul_(self.term.center, p)

    def backward(self, a: Tensor, half: Tensor, radius: Tensor, final: bool) -> Tensor:
        state = self.state
        state["a"] = state["a"].lerp_(a, DAMPING) if "a" in state else a * DAMPING
        convex = a.sign().relu_()
        width = (a.abs() * (self.term.radius * self.term.limit)).mul_(per_sample(half, a))
        width = width.addcmul_(convex, self.typical_move(radius)).add_(1e-30)
        tau = (convex * state["tau"]).addcdiv_(state["p"], width).clamp_(-1, 1)
        state["tau"].lerp_(tau, KINK_DAMPING)
        return self.moved(a, tau, final)

    def shares(self) -> Tensor:
        return (self.state["a"] < 0).to(self.state["a"])

    def decisions(self) -> State:
        return {"slopes": super().decisions()["slopes"]}


class Groups(Rule):
    """An op whose sector covers groups of entries. Its coefficients follow its gradient at the anchor."""

    def forward(self, p: Tensor, half: Tensor) -> Tensor:
        state, term = self.state, self.term
        state["p"] = state["anchor"] = operand(self.node, p)
        if "a" not in state:
            return rule_for(self.node, VALUE_RULES)(self.node, p)
        state["anchor"] = state["p"] + state["b"] * term.limit * per_sample(half, state["b"])
        drop = state["a"] * (term.radius.square() * term.limit) * per_sample(half, state["a"])
        return (self.value(state["anchor"]) - drop).view(-1, *self.node.shape)

    def value(self, anchor: Tensor) -> Tensor:
        return rule_for(self.node, VALUE_RULES)(self.node, anchor)

    def gradient(self, a: Tensor) -> Tensor:
        with torch.enable_grad():
            anchor = self.state["anchor"].detach().requires_grad_()
            return pulled_back(self.value(anchor), [anchor], a)[0].nan_to_num(0, 0, 0)

    def backward(self, a: Tensor, half: Tensor, radius: Tensor, final: bool) -> Tensor:
        state = self.state
        state["coefficients"] = b = self.gradient(a)
        for key, value in (("a", a), ("b", b)):
            state[key] = state[key].lerp(value, DAMPING) if key in state else value * DAMPING
        return b

    def decisions(self) -> State:
        return {"coefficients": self.state["coefficients"]}

    def used(self, half: Tensor) -> Tensor:
        a, b, term = self.state["a"], self.state["b"], self.term
        sums = ((a * term.radius).square() * term.limit, b.square() * term.limit)
        return (sums[0].flatten(1).sum(1) - sums[1].flatten(1).sum(1))[:, None] * half[:, None].square()


class Pool(Groups):
    """A max-pool. Each window's coefficient is shared among its entries, by steps of Frank and Wolfe."""

    def value(self, anchor: Tensor) -> Tensor:
        return anchor.amax(-1, keepdim=True)

    def gradient(self, a: Tensor) -> Tensor:
        state = self.state
        winners = torch.where(a > 0, state["p"], state["anchor"]).max(-1).indices
        wanted = F.one_hot(winners, state["p"].shape[-1]).to(a)
        state["steps"] = state.get("steps", a.new_zeros(len(a))) + 1
        state["weights"] = state.get("weights", wanted).lerp(wanted, per_sample(3 / (state["steps"] + 4), a))
        return a * state["weights"]

    def backward(self, a: Tensor, half: Tensor, radius: Tensor, final: bool) -> Tensor:
        a = a.reshape(*self.state["p"].shape[:-1], 1)
        return from_windows(self.node, super().backward(a, half, radius, final))


def _rule(node: Node[Any], term: Term) -> Rule:
    term = Term(term.center.float(), term.radius.float(), term.limit.float())
    if isinstance(node.op, ops.Activation):
        return (Kink if Kink.fits(node, term) else Curve)(node, term, {})
    return (Pool if isinstance(node.op, ops.MaxPool) else Groups)(node, term, {})


class Iteration:
    """For samples x (R, *shape) and margins `specs` (R, outputs), which can lose `room` (R,).

    `radius` (R,) is a first guess at the result.
    """

    def __init__(self, query: Query, x: Tensor, specs: Tensor, room: Tensor, radius: Tensor) -> None:
        assert query.constants is not None
        self.graph = graph = query.graph.to(dtype=torch.float32)
        self.rules = {index: _rule(graph.nodes[index], term) for index, term in query.constants.form.items()}
        self.reach = {index: float(bound) for index, bound in query.balls.items()}
        self.box = [end.float() for end in query.domain.hull()] if query.domain.is_bounded else None
        given = {"x": x, "specs": specs, "room": room, "radius": radius, "half": radius.square() / room}
        self.state = {key: value.float() for key, value in given.items()}
        self.state["step"] = torch.zeros_like(self.state["x"])
        self.state["margin"], self.steps = self._forward(), 0

    def keep(self, rows: Tensor) -> None:
        self.state = {key: value[rows] for key, value in self.state.items()}
        for index, rule in self.rules.items():
            self.rules[index] = replace(rule, state={key: value[rows] for key, value in rule.state.items()})

    def run(self, steps: int) -> tuple[State, Tensor]:
        """Go on for so many steps. Return the decisions of the last, and about the radii that they prove."""
        state = self.state
        for step in range(steps):
            self._backward(final=False)
            if step == steps // 2:
                self._choose_shares()
            lost, self.steps = (state["margin"] - self._forward()) / state["room"], self.steps + 1
            if self.steps > 3:
                state["half"] = state["half"] / lost.nan_to_num(1).clamp(0.5, 2) ** SCALE_DAMPING
        self._backward(final=True)
        self._choose_shares()
        parts = [state["step"].square(), *(rule.used(state["half"]) for rule in self.rules.values())]
        used = torch.stack([part.flatten(1).sum(1) for part in parts]).sum(0)
        state["radius"] = used.sqrt().where(used > 0, state["radius"])
        decisions = {
            f"{key}/{index}": value
            for index, rule in self.rules.items()
            for key, value in rule.decisions().items()
        }
        return decisions | {"scale": 1 / (2 * state["half"])}, state["radius"].double()

    def _forward(self) -> Tensor:
        state = self.state

        def nonlinear(node: Node[Any], p: Tensor) -> Tensor:
            return self.rules[node.index].forward(p, state["half"])

        rules = dict.fromkeys(VALUE_RULES, nonlinear) | dict.fromkeys(ops.LINEAR, linear.apply)
        logits = walk_to_output(self.graph, rules, state["x"] + state["step"])
        return (logits.reshape_as(state["specs"]) * state["specs"]).sum(1)

    def _backward(self, final: bool) -> None:
        state = self.state

        def nonlinear(node: Node[Any], a: Tensor) -> Tensor:
            return self.rules[node.index].backward(a, state["half"], state["radius"], final)

        g = backward(self.graph, state["specs"].view(-1, *self.graph.output.shape), nonlinear)
        wanted = g * per_sample(-state["half"], g)
        if self.box:
            wanted = (state["x"] + wanted).clamp(*self.box) - state["x"]
        state["step"] = state["step"].lerp(wanted, DAMPING)

    def _choose_shares(self) -> None:
        for rule in self.rules.values():
            if type(rule) is Curve:
                reach = self.reach.get(rule.node.inputs[0], math.inf)
                rule.choose_shares(self.state["half"], reach * self.state["radius"])
