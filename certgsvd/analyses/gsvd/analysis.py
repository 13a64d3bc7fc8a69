"""From a network to its certified GSVD."""

from typing import Any

import torch

from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.core.ellipsoids.check import Evidence
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.lipschitz.output import coordinate_gains, gain_matrices
from certgsvd.core.lipschitz.pins import has_pins, with_pins
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.domains import anchor_in
from certgsvd.frontends.units import require_unnormalized
from certgsvd.options import DEFAULT_SLACK, Construction, Effort, Method, choose, resolve_device
from certgsvd.search.crown.domains import find_ranges
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.methods import upper_bound
from certgsvd.search.factors import check_slack, from_ellipsoid, from_gains

MAX_OUTPUTS = 2**13


@standard_settings()
def gsvd(
    network: Network,
    anchor: Any = None,
    *,
    slack: float = DEFAULT_SLACK,
    construction: str = Construction.ELLIPSOID,
    domain: Domain = EVERYWHERE,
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
    """
    if network.output_size > MAX_OUTPUTS:
        raise InputError(
            f"U would be {network.output_size:,} on a side, past the limit of {MAX_OUTPUTS:,} outputs; "
            "decompose the model up to a narrower layer"
        )
    construction, effort = choose(Construction, construction), choose(Effort, effort)
    slack, shape, domain = check_slack(slack), network.input_shape, domain.fitted(network.input_shape)
    anchor = anchor_in(domain, anchor, shape)
    require_unnormalized(anchor, network)
    graph = with_pins(network.graph.to(resolve_device(device)), domain)
    with torch.no_grad():
        ranges, refined = find_ranges(graph, domain)
        units = block_bounds(graph, ranges, progress)
        if construction is Construction.GAINS:
            factors = from_gains(coordinate_gains(graph, units, ranges), slack)
            evidence = refined.added_to(Evidence(matrices=gain_matrices(units), pins=has_pins(graph)))
            return GSVD(network, domain, anchor, factors, str(construction), evidence)
        proof, notes = upper_bound(graph, units, ranges, Method.ELLIPSOID, effort, seed, progress)
        factors = from_ellipsoid(proof.ellipsoid, slack, linear=not proof.evidence.multipliers)
    return GSVD(
        network, domain, anchor, factors, str(construction), refined.added_to(proof.evidence), tuple(notes)
    )
