"""Tries the routes on a chunk of samples, cheapest first. Untrusted: only `routes` proves anything."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import refinement_cost
from certgsvd.core.errors import ProofFailure, UnsupportedModel
from certgsvd.core.graph.activations import SMOOTH
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.radii import routes
from certgsvd.core.radii.constants import margin_constants
from certgsvd.core.radii.routes import Probe
from certgsvd.core.radii.setting import REFINEMENT_WORK, Setting
from certgsvd.options import Effort
from certgsvd.search.cost import pass_cost
from certgsvd.search.crown.slopes import optimise_radii, optimise_slopes
from certgsvd.search.ellipsoids.costs import Cost, anchored_cost
from certgsvd.search.radii import anchored as anchored_search
from certgsvd.search.radii.bisection import LARGEST_RADIUS, bisect
from certgsvd.search.radii.ledger import Ledger

# A claim leaves this share of each margin unused, so that it verifies on other machines too.
HAIR = 1e-7
# The most that bounding one sample's margins once may take, in multiply-adds.
MOST_CROWN_WORK = 2e11
# A smooth curve has no stable neurons and costlier lines, so one step on its slopes is worth this many.
SMOOTH_STEP_COST = 4


@dataclass(frozen=True)
class Round:
    """What an effort adds to the ones below it, for each sample."""

    slope_steps: int
    deep_work: float
    ellipsoid_passes: int
    ellipsoid_cost: Cost


ROUNDS = {
    Effort.BALANCED: Round(24, 4e10, 3, Cost(2e11, 2**25)),
    Effort.THOROUGH: Round(96, 2e12, 5, Cost(2e12, 2**26)),
}


def crown_is_affordable(setting: Setting) -> bool:
    return (setting.classifier.margin_count + 1) * pass_cost(setting.graph) <= MOST_CROWN_WORK


def ellipsoid_cost(setting: Setting) -> Cost | None:
    """Of one anchored pass; None where that route does not apply."""
    if setting.norm != 2 or not setting.graph.nonlinear:
        return None
    try:
        return anchored_cost(setting.graph)
    except (ProofFailure, UnsupportedModel):
        return None


class Search:
    """For correctly classified samples. With `eps`, costly routes serve only undecided ones."""

    def __init__(self, setting: Setting, x: Tensor, labels: Tensor, eps: float | None) -> None:
        self.setting, self.x, self.labels, self.eps = setting, x, labels, eps
        self.ledger = Ledger(x, setting.classifier.margin_count)
        self.specs = setting.classifier.margins(labels)
        self.room = (self.specs @ evaluate(setting.graph, x)[..., None])[..., 0] - setting.least_margin
        # A counterexample's distance, where one is known.
        self.ceiling = x.new_full((len(x),), math.inf)

    @property
    def undecided(self) -> Tensor:
        radii, hopeful = self.ledger.radii, self.room.amin(1) > 0
        if self.eps is None:
            return (hopeful & (radii * 1.005 < self.ceiling.clamp(max=LARGEST_RADIUS))).nonzero()[:, 0]
        return (hopeful & (radii < self.eps) & (self.ceiling > self.eps)).nonzero()[:, 0]

    def by_constants(self) -> None:
        if self.setting.constants is None:
            return
        ideal = (
            (self.room / margin_constants(self.setting, self.labels)).nan_to_num(0).clamp(0, LARGEST_RADIUS)
        )
        probes = [Probe(routes.CONSTANTS, r) for r in ideal.amax(1).minimum(4 * ideal.amin(1)).tolist()]
        radii = routes.ROUTES[routes.CONSTANTS](self.setting, self.x, self.labels, probes)
        self.ledger.record(torch.arange(len(self.x), device=self.x.device), probes, radii * (1 - 10 * HAIR))

    def by_bounds(self, route: str, bound: Callable[[Tensor, Tensor], Tensor], beyond_eps: bool) -> None:
        """Try `bound(samples, radii)`, which bounds the margins: at `eps`, and then at the best radius."""

        def used(samples: Tensor, radii: Tensor) -> Tensor:
            needed = self.ledger.table[samples] < radii[:, None]
            shares = self._record(samples, [Probe(route, r) for r in radii.tolist()], bound(samples, radii))
            return torch.where(needed, shares, 0).amax(1)

        if self.eps is not None and len(samples := self.undecided):
            used(samples, self.x.new_full((len(samples),), self.eps))
        if beyond_eps:
            floor = self.ledger.radii
            ceiling = torch.where(self.room.amin(1) > 0, self.ceiling, 0)
            bisect(used, torch.where(ceiling.isfinite(), ceiling / 2, 1.0), floor, ceiling)

    def by_crown(self, beyond_eps: bool) -> None:
        def bound(samples: Tensor, radii: Tensor) -> Tensor:
            return routes.crown_margins(self.setting, self.x[samples], self.labels[samples], radii)

        if crown_is_affordable(self.setting):
            self.by_bounds(routes.CROWN, bound, beyond_eps)

    def by_optimised_crown(self, plan: Round) -> None:
        setting, samples = self.setting, self.undecided
        samples = samples[self.ledger.radii[samples] > 0] if self.eps is None else samples
        if not len(samples) or not crown_is_affordable(setting):
            return
        radii = self.ledger.radii[samples] if self.eps is None else self.x.new_full((len(samples),), self.eps)
        smooth = any(getattr(node.op, "kind", None) in SMOOTH for node in setting.graph.nodes)
        steps = plan.slope_steps // SMOOTH_STEP_COST if smooth else plan.slope_steps
        deep = plan.slope_steps * refinement_cost(setting.graph) <= plan.deep_work
        task = setting.graph, setting.region(self.x[samples], radii), self.specs[samples]
        options: dict[str, Any] = {
            "arithmetic": setting.arithmetic,
            "balls": setting.balls,
            "work": REFINEMENT_WORK,
            "deep": deep,
        }
        if self.eps is None:
            radii, slopes = optimise_radii(*task, steps=steps, **options)
            # That search aims at a margin of 0, with no hair to spare.
            radii = radii * (1 - 1e3 * HAIR - 4 * setting.least_margin / self.room[samples].amin(1)).clamp(
                min=0
            )
        else:
            slopes = optimise_slopes(*task, steps=steps, **options)
        probes = [
            Probe(routes.OPTIMISED, radius, {key: value[row] for key, value in slopes.items()})
            for row, radius in enumerate(radii.tolist())
        ]
        self._record(
            samples,
            probes,
            routes.crown_margins(setting, self.x[samples], self.labels[samples], radii, slopes),
        )

    def by_ellipsoid(self, plan: Round, seed: int, report: Callable[[float], None]) -> None:
        cost, limit = ellipsoid_cost(self.setting), plan.ellipsoid_cost
        if cost is None or cost.work > limit.work or cost.entries > limit.entries:
            return
        samples = self.undecided
        for done, sample in enumerate(samples.tolist()):
            report(done / len(samples))
            known = self.ledger.table[sample].clamp(min=(self.eps or 0) / 2)
            if not known.min() > 0:
                continue
            found = anchored_search.search(
                self.setting, self.x[sample], self.labels[sample], known, plan.ellipsoid_passes, seed
            )
            for radius, multipliers, radii in found:
                probe = Probe(routes.ANCHORED, radius, multipliers)
                self.ledger.record(samples[done, None], [probe], radii[None] * (1 - 10 * HAIR))
                if self.eps is not None and self.ledger.radii[sample] >= self.eps:
                    break

    def _record(self, samples: Tensor, probes: Sequence[Probe], margins: Tensor) -> Tensor:
        """Record the margins that are proved with a hair to spare, and return the share given up of each."""
        shares = 1 + HAIR - (margins - self.setting.least_margin) / self.room[samples]
        holds = (shares < 1) & (margins > self.setting.least_margin)
        radii = margins.new_tensor([probe.radius for probe in probes])
        self.ledger.record(samples, probes, torch.where(holds, radii[:, None], 0))
        return shares
