"""From a network to its certified GSVD."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from certgsvd.analyses.gsvd.result import GSVD, AnchoredGSVD, CertifiedGSVD
from certgsvd.calls import public
from certgsvd.core.certificate.schema import AnchoredGSVDClaim, GSVDClaim
from certgsvd.core.ellipsoids.anchored import AnchoredRanges
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.lipschitz.output import coordinate_gains, gain_matrices
from certgsvd.core.lipschitz.pins import has_pins, with_pins
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.domains import anchor_in
from certgsvd.frontends.arguments import Inputs, Model, on_domain
from certgsvd.frontends.units import require_unnormalized
from certgsvd.options import DEFAULT_SLACK, Construction, Effort, Objective, choose, resolve_device
from certgsvd.search.crown.domains import find_ranges
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.spectrum import prove_spectrum
from certgsvd.search.factors import check_slack, from_ellipsoid, from_gains
from certgsvd.search.witness.columns import find_witnesses

MAX_OUTPUTS = 2**13
# With k parts, a smooth curve's anchored slopes span (k + 1)/2k of those between any two points.
SECANT_PARTS = 8

Result = TypeVar("Result", bound=CertifiedGSVD)


@public
@standard_settings()
def gsvd(
    network: Model,
    anchor: Any = None,
    *,
    slack: float = DEFAULT_SLACK,
    construction: str = Construction.ELLIPSOID,
    objective: str = Objective.LARGEST,
    witnesses: bool = True,
    domain: Inputs = None,
    example: Tensor | None = None,
    effort: str = Effort.BALANCED,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> GSVD:
    """Prove f(x) = f(x₀) + UΣv(x) on the domain, with v injective and ‖v(x)‖ = ‖x − x₀‖ for the anchor x₀.

    With n inputs and p outputs, U is orthogonal (p, p), Σ = [diag(σ) 0] is (p, p + n), and v is the lift.
    `anchor` is one input; by default, the domain's middle. A larger `slack`, in (0, 1), makes σ larger and
    v closer to an isometry. The `construction` "ellipsoid" takes U and σ from the axes of an ellipsoid
    around f(x) − f(x′); "gains" bounds each output alone, and U then sorts the outputs.

    The `objective` "largest" keeps σ₁·√(1 − slack) at the Lipschitz bound, and "volume" makes the product of
    all σ least. With `witnesses`, a pair of inputs along each column of U shows how loose its σ may be.
    """
    network, domain = on_domain(network, example, domain)
    construction, objective = choose(Construction, construction), choose(Objective, objective)
    gains = construction is Construction.GAINS
    if gains and objective is Objective.VOLUME:
        raise InputError(
            "--objective volume shapes an ellipsoid, so it does not go with --construction gains"
        )
    claim = GSVDClaim.model_validate(
        {
            "construction": str(construction),
            "slack": check_slack(slack),
            "objective": None if gains else str(objective),
        }
    )
    return _decomposed(GSVD, claim, network, anchor, domain, witnesses, effort, device, seed, progress)


@public
@standard_settings()
def anchored_gsvd(
    network: Model,
    anchor: Any = None,
    within: float | None = None,
    *,
    slack: float = DEFAULT_SLACK,
    objective: str = Objective.LARGEST,
    witnesses: bool = True,
    domain: Inputs = None,
    example: Tensor | None = None,
    effort: str = Effort.BALANCED,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> AnchoredGSVD:
    """As `gsvd`, but σ need only hold for the pairs (x, x₀), so it is smaller, and no Lipschitz bound.

    x ranges over the bounded `domain` or, with `within`, over its part within that L2 distance of the anchor.
    """
    network, domain = on_domain(network, example, domain)
    if within is not None:
        if anchor is None or domain.within is not None:
            raise InputError("`within` is a ball around the anchor: give an anchor, and no other ball")
        domain = replace(domain, center=anchor, within=within)
    if not domain.is_bounded:
        raise InputError("an anchored GSVD needs a bounded domain: give --center and --within, or --box")
    claim = AnchoredGSVDClaim.model_validate(
        {"slack": check_slack(slack), "objective": str(choose(Objective, objective)), "parts": SECANT_PARTS}
    )
    return _decomposed(
        AnchoredGSVD, claim, network, anchor, domain, witnesses, effort, device, seed, progress
    )


def _decomposed(
    kind: type[Result],
    claim: GSVDClaim | AnchoredGSVDClaim,
    network: Network,
    anchor: Any,
    domain: Domain,
    witnessed: bool,
    effort: str,
    device: str,
    seed: int,
    progress: Progress,
) -> Result:
    if network.output_size > MAX_OUTPUTS:
        raise InputError(
            f"U would be {network.output_size:,} on a side, past the limit of {MAX_OUTPUTS:,} outputs; "
            "decompose the model up to a narrower layer"
        )
    effort, shape, domain = choose(Effort, effort), network.input_shape, domain.fitted(network.input_shape)
    anchor = anchor_in(domain, anchor, shape)
    require_unnormalized(anchor, network)
    graph = with_pins(network.graph.to(resolve_device(device)), domain)
    with torch.no_grad():
        ranges, refined = find_ranges(graph, domain)
        units = block_bounds(graph, ranges, progress)
        if isinstance(claim, AnchoredGSVDClaim):
            point = domain.fitted(shape, graph.device).enclosure(anchor[None].to(graph.device))
            ranges = AnchoredRanges(graph, ranges, point, claim.parts)
        if claim.objective is None:
            factors, notes = from_gains(coordinate_gains(graph, units, ranges), claim.slack), list[str]()
            evidence = Evidence(matrices=gain_matrices(units), pins=has_pins(graph))
        else:
            proof, notes = prove_spectrum(
                graph, units, ranges, Objective(claim.objective), effort, seed, progress
            )
            factors = from_ellipsoid(proof.ellipsoid, claim.slack, linear=not proof.evidence.multipliers)
            evidence = proof.evidence
    witnesses = None
    if witnessed:
        end = anchor if kind.anchored else None
        witnesses = find_witnesses(graph, domain, factors.U, end, effort, seed, progress)
        if (count := len(witnesses.slopes)) < network.output_size:
            notes.append(f"At this effort and input size, only the first {count:,} σ have a witness.")
    return kind(network, domain, anchor, factors, claim, refined.added_to(evidence), witnesses, tuple(notes))
