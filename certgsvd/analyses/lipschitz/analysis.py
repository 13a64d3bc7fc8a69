"""From a network to a bracket on its Lipschitz constant."""

from dataclasses import replace
from functools import partial

from certgsvd.analyses.lipschitz.formula import describe
from certgsvd.analyses.lipschitz.growth import growth
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.lipschitz.blocks import bound_units, compose
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.frontends.custom import blame_rules
from certgsvd.frontends.units import require_unnormalized
from certgsvd.options import Effort, Method, choose, resolve_device
from certgsvd.search.crown.domains import find_ranges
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
    """Prove lower ≤ sup ‖f(x) − f(x′)‖₂/‖x − x′‖₂ ≤ upper over the domain, rounding included."""
    effort, method = choose(Effort, effort), choose(Method, method)
    graph, domain = network.graph.to(resolve_device(device)), domain.fitted(network.input_shape)
    if domain.center is not None:
        require_unnormalized(domain.center, network)
    ranges, refined = find_ranges(graph, domain)
    units = bound_units(graph, ranges, progress)
    proof, notes = upper_bound(graph, units, ranges, method, effort, seed, progress)
    proof = replace(proof, evidence=refined.added_to(proof.evidence))
    witness = find_witness(graph, domain, effort, seed, progress)
    if witness.slope > float(proof.upper):
        blame_rules(graph)
        raise AssertionError(f"the witness's slope {witness.slope} exceeds the bound {proof.upper}")
    used = method if proof.evidence.sections else Method.BLOCKS
    block_bound = compose(units)[graph.output.index]
    layers = partial(growth, graph, units, ranges, proof, witness)
    return LipschitzBound(
        network, domain, proof, str(used), block_bound, describe(graph, units), witness, layers, tuple(notes)
    )
