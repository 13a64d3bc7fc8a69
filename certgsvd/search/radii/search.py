"""Tries the routes on a chunk of samples, cheapest first. Untrusted: only `routes` proves anything."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.errors import ProofFailure, UnsupportedModel
from certgsvd.core.graph.activations import SMOOTH
from certgsvd.core.radii.centres import AtSamples, at_samples, norms_apply
from certgsvd.core.radii.constants import constant_radii
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import ANCHORED, CONSTANTS, CROWN, FORM, OPTIMISED, ROUTES, Proofs
from certgsvd.options import Effort
from certgsvd.search.attack.record import Record
from certgsvd.search.cost import pass_cost
from certgsvd.search.crown import refining
from certgsvd.search.crown.slopes import optimise_slopes
from certgsvd.search.ellipsoids.costs import Cost, anchored_cost
from certgsvd.search.radii import aiming, anchored, form
from certgsvd.search.radii.best import BestRadii
from certgsvd.search.radii.bisection import LARGEST_RADIUS, largest_radii
from certgsvd.search.radii.crown import Crown
from certgsvd.search.radii.proofs import rows_of
from certgsvd.search.radii.splitting import Splitting
from certgsvd.search.trees.engine import Limits

# Where plain CROWN gives up less than this share of a margin, a few steps on its slopes mostly save it.
NEAR_MISS, NEAR_MISS_STEPS = 1.03, 3
# The most that bounding one sample's margins once may take, in multiply-adds.
MOST_CROWN_WORK = 2e11
# A smooth curve has no stable neurons and costlier lines, so one step on its slopes is worth this many.
SMOOTH_STEP_COST = 4
# Boxes are tried where rounding bounded by norms takes this share of a typical rival's radius.
NORMS_LOSS = 0.25


@dataclass(frozen=True)
class Round:
    """What an effort adds to the ones below it, for each sample."""

    form_stages: tuple[int, ...]
    slope_steps: int
    deep_work: float
    ellipsoid_passes: int
    ellipsoid_cost: Cost
    # Slopes are not optimised where the ellipsoid raised the radius by this factor: they seldom gain as much.
    ellipsoid_lead: float
    splitting_work: float


ROUNDS = {
    Effort.BALANCED: Round((20, 20, 40), 24, 4e10, 3, Cost(2e11, 2**25), 1.1, 6e9),
    Effort.THOROUGH: Round((100, 200), 96, 2e12, 5, Cost(2e12, 2**26), math.inf, 1.2e12),
}


def crown_is_affordable(query: Query) -> bool:
    return (query.classifier.margin_count + 1) * pass_cost(query.graph) <= MOST_CROWN_WORK


def ellipsoid_cost(query: Query) -> Cost | None:
    """Of one anchored pass; None where that route does not apply."""
    if query.norm != 2 or not query.graph.nonlinear:
        return None
    try:
        return anchored_cost(query.graph)
    except (ProofFailure, UnsupportedModel):
        return None


def shared_pass(query: Query, x: Tensor) -> AtSamples | None:
    """The one pass that gives both the logits and the rounding errors by norms, where those serve."""
    return at_samples(query, x) if _norms_serve(query) else None


def _norms_serve(query: Query) -> bool:
    return query.constants is not None and query.norm == 2 and norms_apply(query)


class Search:
    """For correctly classified samples. With `eps`, costly routes serve only those undecided at theirs."""

    def __init__(
        self, query: Query, x: Tensor, labels: Tensor, eps: float | Tensor | None, at: AtSamples | None = None
    ) -> None:
        self.query, self.x, self.labels = query, x, labels
        self.eps = (
            None if eps is None else torch.as_tensor(eps, dtype=torch.float64).to(x.device).expand(len(x))
        )
        self.at = at or shared_pass(query, x)
        self.best = BestRadii(query, x, labels, self.at.logits if self.at else None)
        # A counterexample's distance, where one is known.
        self.ceiling = x.new_full((len(x),), math.inf)

    @property
    def undecided(self) -> Tensor:
        return self._unsettled(self.eps)

    def _unsettled(self, eps: Tensor | None) -> Tensor:
        radii, hopeful = self.best.radii, self.best.room.amin(1) > 0
        if eps is None:
            return (hopeful & (radii * 1.005 < self.ceiling.clamp(max=LARGEST_RADIUS))).nonzero()[:, 0]
        return (hopeful & (radii < eps) & (self.ceiling > eps)).nonzero()[:, 0]

    def by_constants(self) -> None:
        if self.query.constants is None:
            return
        ideal = self.best.by_constants
        tried = ideal.amax(1).minimum(4 * ideal.amin(1))
        samples = self._everyone
        # Boxes cost several times more, and serve where norms do not apply or lose much.
        for by_norms in (True, False) if _norms_serve(self.query) else (False,):
            decisions = {"norms": torch.ones_like(samples, dtype=torch.uint8)} if by_norms else {}
            batch, x, labels = (
                Proofs(CONSTANTS, samples, tried[samples], decisions),
                self.x[samples],
                self.labels[samples],
            )
            if by_norms and self.at:
                radii = constant_radii(self.query, self.query.region(x, tried), labels, True, self.at)
            else:
                radii = ROUTES[CONSTANTS].check(self.query, x, labels, batch)
            self.best.record_radii(samples, rows_of(CONSTANTS, batch.radii, decisions, None), radii)
            if not by_norms or not len(samples := self._lost_to_norms()):
                return

    def _lost_to_norms(self) -> Tensor:
        """The samples that lose much to rounding, which a thin margin does not explain."""
        ideal = self.best.by_constants
        return (ideal.amin(1) - self.best.radii > NORMS_LOSS * ideal.median(1).values).nonzero()[:, 0]

    def by_form(self, plan: Round, beyond_eps: bool) -> None:
        hopeful = self.best.by_constants.amin(1) > 0
        samples = self._unsettled(None if beyond_eps else self.eps)
        if len(samples := samples[hopeful[samples]]):
            eps = None if beyond_eps or self.eps is None else self.eps[samples]
            form.widen(self.best, self.labels, samples, eps, plan.form_stages)

    def by_crown(self, beyond_eps: bool) -> None:
        """At `eps`, and then at the best radius."""
        if not crown_is_affordable(self.query):
            return
        crown = Crown(self.best, self._everyone, CROWN)
        if self.eps is not None and len(samples := self.undecided):
            loss = crown.check(samples, self._at_eps(samples))
            self._by_slopes(CROWN, samples[(loss >= 1) & (loss < NEAR_MISS)], NEAR_MISS_STEPS, deep=False)
        if beyond_eps:
            crown.widen(*self._start_and_ceiling())

    def by_unchecked_bounds(
        self, route: str, bound: Callable[[Tensor, Tensor], Tensor], beyond_eps: bool
    ) -> None:
        """As `by_crown`, with another engine's `bound(samples, radii)` on the margins."""

        def loss(samples: Tensor, radii: Tensor) -> Tensor:
            return self.best.record_margins(samples, rows_of(route, radii, {}, None), bound(samples, radii))

        if self.eps is not None and len(samples := self.undecided):
            loss(samples, self._at_eps(samples))
        if beyond_eps:
            start, ceiling = self._start_and_ceiling()
            largest_radii(loss, start, self.best.radii, ceiling)

    def by_optimised_crown(self, plan: Round, earlier: Tensor) -> None:
        """`earlier` are the radii that the ellipsoid started from."""
        graph, samples, radii = self.query.graph, self.undecided, self.best.radii
        if self.eps is None:
            samples = samples[((radii > 0) & (radii < plan.ellipsoid_lead * earlier))[samples]]
        smooth = any(getattr(node.op, "kind", None) in SMOOTH for node in graph.nodes)
        steps = plan.slope_steps // SMOOTH_STEP_COST if smooth else plan.slope_steps
        if crown_is_affordable(self.query):
            deep = plan.slope_steps * refining.refinement_cost(graph) <= plan.deep_work
            self._by_slopes(OPTIMISED, samples, steps, deep)

    def by_ellipsoid(self, plan: Round, seed: int, report: Callable[[float], None]) -> None:
        cost, limit = ellipsoid_cost(self.query), plan.ellipsoid_cost
        if cost is None or cost.work > limit.work or cost.entries > limit.entries:
            return
        known = self.best.without_form.maximum(self._at_eps(self._everyone)[:, None] / 2)
        samples, size = self.undecided, aiming.stack_size(self.query.graph)
        samples = samples[known[samples].amin(1) > 0]
        enough = torch.full_like(self.ceiling, math.inf) if self.eps is None else self.eps
        for first in range(0, len(samples), size):
            report(first / len(samples))
            stack = samples[first : first + size]
            anchored.widen(self.best, stack, known[stack], enough[stack], plan.ellipsoid_passes, seed)

    def by_splitting(
        self, record: Record, limits: Limits, seed: int, report: Callable[[float], None]
    ) -> None:
        """With that much work for each sample, and an equal share of the time that is left."""
        samples = self.undecided.tolist() if crown_is_affordable(self.query) else []
        if self.eps is None and limits.work <= ROUNDS[Effort.BALANCED].splitting_work:
            # A small tree gains a little on CROWN's radius, and so nothing where an ellipsoid leads.
            samples = [sample for sample in samples if self.best.route(sample) not in (ANCHORED, FORM)]
        for done, sample in enumerate(samples):
            report(done / len(samples))
            share = (limits.deadline - time.monotonic()) / (len(samples) - done)
            own, splitting = (
                replace(limits, deadline=time.monotonic() + share),
                Splitting(self.best, record, sample, seed),
            )
            if self.eps is None:
                splitting.widen(own)
            else:
                splitting.at(float(self.eps[sample]), own)

    def _by_slopes(self, route: str, samples: Tensor, steps: int, deep: bool) -> None:
        if not len(samples):
            return
        radii = self.best.radii[samples] if self.eps is None else self._at_eps(samples)
        problem = self.query.problem(self.x[samples], radii, with_balls=route == OPTIMISED)
        refiner, grow = refining.within_budget(problem.graph), self.eps is None
        slopes, aims = optimise_slopes(
            problem,
            self.best.specs[samples],
            refiner,
            steps=steps,
            deep=deep,
            grow=grow,
            least=self.best.least[samples],
        )
        crown = Crown(self.best, samples, route, slopes)
        if grow:
            crown.widen(aims, self.ceiling[samples])
        else:
            crown.check(torch.arange(len(samples), device=samples.device), radii)

    @property
    def _everyone(self) -> Tensor:
        return torch.arange(len(self.x), device=self.x.device)

    def _at_eps(self, samples: Tensor) -> Tensor:
        return self.x.new_zeros(len(samples)) if self.eps is None else self.eps[samples]

    def _start_and_ceiling(self) -> tuple[Tensor, Tensor]:
        ceiling = torch.where(self.best.room.amin(1) > 0, self.ceiling, 0)
        return torch.where(ceiling.isfinite(), ceiling / 2, 1.0), ceiling
