"""From a network to a bracket on its Lipschitz constant."""

from dataclasses import replace

from certgsvd.analyses.lipschitz.formula import describe
from certgsvd.analyses.lipschitz.growth import stored_figures
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.lipschitz.figures import figures_of, witness_growth
from certgsvd.core.lipschitz.pins import with_pins
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.rigor.scalar import UpperBound
from certgsvd.frontends.custom import blame_rules
from certgsvd.frontends.units import require_unnormalized
from certgsvd.options import Effort, Method, choose, resolve_device
from certgsvd.search.crown.domains import find_ranges
from certgsvd.search.ellipsoids.matrices import block_bounds
from certgsvd.search.ellipsoids.methods import upper_bound
from certgsvd.search.witness.pairs import find_witness


@standard_settings()
def lipschitz(
    network: Network,
    *,
    domain: Domain = EVERYWHERE,
    effort: str = Effort.BALANCED,
    method: str = Method.ELLIPSOID,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> LipschitzBound:
    """Prove lower ≤ sup ‖f(x) − f(x′)‖₂/‖x − x′‖₂ ≤ upper over the domain, rounding included.

    `lower` is the slope between two inputs of the domain, the witness. For `upper`, the `method` "blocks"
    multiplies the layers' own constants; "ellipsoid" carries an ellipsoid around f(x) − f(x′) through the
    layers, with multipliers that approach those of the semidefinite program LipSDP; "sdp" solves that
    program, for small models. More `effort` narrows the bracket. `seed` fixes every random start.
    """
    effort, method = choose(Effort, effort), choose(Method, method)
    graph, domain = network.graph.to(resolve_device(device)), domain.fitted(network.input_shape)
    if domain.center is not None:
        require_unnormalized(domain.center, network)
    graph = with_pins(graph, domain)
    ranges, refined = find_ranges(graph, domain)
    units = block_bounds(graph, ranges, progress)
    proof, notes = upper_bound(graph, units, ranges, method, effort, seed, progress)
    proof = replace(proof, evidence=refined.added_to(proof.evidence))
    witness = find_witness(graph, domain, effort, seed, progress)
    if witness.slope > float(proof.upper):
        blame_rules(graph)
        raise AssertionError(f"the witness's slope {witness.slope} exceeds the bound {proof.upper}")
    used = method if proof.evidence.sections else Method.BLOCKS
    figures = figures_of(units, proof.reach, witness_growth(graph, witness.pair))
    stored = stored_figures(figures, graph, witness.pair)
    block_bound, formula = UpperBound.of(figures.block_bound), describe(figures.blocks)
    return LipschitzBound(
        network, domain, proof, str(used), block_bound, formula, witness, stored, tuple(notes)
    )
