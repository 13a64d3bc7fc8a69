"""The GSVD of any callable, with gains from data and ascent (after Brown et al.). Nothing here is proved."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.analyses.gsvd.analysis import MAX_OUTPUTS
from certgsvd.analyses.gsvd.lift import Decomposition
from certgsvd.blackbox.gain_ascent import GainAscent
from certgsvd.blackbox.queries import BlackBox
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain, as_batch
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import repeatable
from certgsvd.domains import anchor_in, in_words
from certgsvd.frontends.arguments import Inputs, as_domain
from certgsvd.frontends.data.streams import stacked
from certgsvd.options import ASCENT_QUERIES, DEFAULT_HELD_OUT, DEFAULT_SLACK
from certgsvd.search.factors import check_slack, from_gains

# The anchor is evaluated once for the gains, and once for the lift.
ANCHOR_QUERIES = 2


@dataclass(frozen=True, eq=False)
class Observations:
    """For each output, the largest |fᵢ(x) − fᵢ(x₀)|/‖x − x₀‖ seen, and the input that shows it."""

    data_gains: Tensor
    gains: Tensor
    witnesses: Tensor
    ascent: str
    fitted: int
    queries: int
    budget: int


class EstimatedGSVD(Decomposition):
    """What `certgsvd.estimate` returns. `held_out_gamma` has γ for each sample that took no part in it."""

    construction = "estimated"

    def __init__(self, model: BlackBox, anchor: Tensor, slack: float, seen: Observations, held_out: Tensor):
        factors = from_gains(seen.gains, slack)
        super().__init__(model, anchor, factors.U, factors.sigma, slack)
        self.name, self.assumptions, self.seen = model.name, model.assumptions, seen
        self.held_out_gamma = self.gamma(held_out) if len(held_out) else anchor.new_zeros(0)

    def gamma(self, x: Any) -> Tensor:
        """γ = 1 − ‖`head_shares`‖² for each input. The lift exists where γ > 0; the slack asks for γ ≥ ε."""
        return 1 - head_shares(self, x).square().sum(1)

    @property
    def violation_rate(self) -> float | None:
        """The share of the held-out samples with γ < ε; None if there are none."""
        gamma = self.held_out_gamma
        return float((gamma < self.slack).double().mean()) if len(gamma) else None


def head_shares(svd: Decomposition, x: Any) -> Tensor:
    """The first p entries of v(x)/‖v(x)‖, by their formula, which also has a value where v has none."""
    x = as_batch(x, tuple(svd.anchor.shape), "the input").to(svd.anchor.device)
    length = (x - svd.anchor).flatten(1).norm(dim=1, keepdim=True)
    head = (svd.function(x).to(x) - svd.anchor_output) @ svd.U / svd.sigma
    if not head.isfinite().all():
        raise InputError("the model returns a NaN or an infinity at one of these inputs")
    return torch.where(length > 0, head / torch.where(length > 0, length, 1), 0)


@public
@repeatable()
def estimate(
    function: Any,
    x: Any,
    anchor: Any = None,
    *,
    slack: float = DEFAULT_SLACK,
    domain: Inputs = None,
    queries: int | None = None,
    gradients: bool = True,
    held_out: float = DEFAULT_HELD_OUT,
    seed: int = 0,
    progress: Progress = silent,
) -> EstimatedGSVD:
    """Estimate a GSVD f(x) = f(x₀) + UΣv(x), with ‖v(x)‖ = ‖x − x₀‖, of any function. Not certified.

    `function` maps (batch, *shape) to (batch, p), `x` is (samples, *shape), and the `anchor` x₀ is one
    sample, by default the domain's middle. Output i has the gain sup |fᵢ(x) − fᵢ(x₀)|/‖x − x₀‖, and σ =
    gain·√(p/(1 − ε)) for the `slack` ε. Each gain starts as the largest in the data, and an ascent within the
    domain raises it, by torch's gradients if there are any and `gradients` allows it. So a gain is too small
    rather than too large.

    The function is evaluated on at most `queries` inputs, the data included. A random share `held_out` of the
    samples serves only to test the result.
    """
    x, domain = stacked(x)[0], as_domain(domain)
    model, slack = BlackBox(function, x), check_slack(slack)
    x, domain = model.samples(x), domain.fitted(model.shape)
    anchor = anchor_in(domain, anchor, model.shape)
    require_inside(domain, x)
    least = len(x) + ANCHOR_QUERIES
    budget = least + ASCENT_QUERIES if queries is None else queries
    if budget < least:
        raise InputError(
            f"the data and the anchor alone take {least} queries; raise --queries, or use --limit"
        )
    generator = torch.Generator().manual_seed(seed)
    kept, fitted = _split(len(x), held_out, generator)
    with torch.no_grad():
        progress("gains from the data", 0.0)
        ascent = _start(model, anchor, x, fitted, domain)
        data_gains = ascent.gains.clone()
        method = ascent.run(budget - least, gradients, generator, progress)
        spent = model.queries + len(kept) + 1
        witnesses = ascent.points.view(-1, *model.shape)
        seen = Observations(data_gains, ascent.gains, witnesses, method, len(fitted), spent, budget)
        return EstimatedGSVD(model, anchor, slack, seen, x[kept])


def require_inside(domain: Domain, x: Tensor) -> None:
    outside = (~domain.contains(x)).nonzero()
    if len(outside):
        raise InputError(
            f"sample {int(outside[0])} lies outside {in_words(domain)}; widen it, or rescale the data"
        )


def _split(count: int, held_out: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    if not 0 <= held_out < 1:
        raise InputError(f"--held-out takes a share from 0 to below 1, not {held_out}")
    kept = min(math.ceil(round(held_out * count, 6)), count - 1)
    order = torch.randperm(count, generator=generator)
    return order[:kept].sort().values, order[kept:].sort().values


def _start(model: BlackBox, anchor: Tensor, x: Tensor, fitted: Tensor, domain: Domain) -> GainAscent:
    base = model(anchor[None])[0]
    if not base.isfinite().all():
        raise InputError(
            f"{model.name} returns a NaN or an infinity at the anchor; choose another with --anchor"
        )
    if len(base) > MAX_OUTPUTS:
        raise InputError(f"{model.name} has {len(base):,} outputs, past the limit of {MAX_OUTPUTS:,}")
    if (x[fitted] == anchor).all():
        raise InputError("every sample is the anchor, so the data shows no gain; give other samples")
    return GainAscent(model, anchor, base, domain, x[fitted], model.finite(x[fitted], fitted))
