"""From a network to a bracket on its Lipschitz constant."""

from collections.abc import Sequence
from functools import partial

from certgsvd.bounds.blocks import Unit, bound_units, compose
from certgsvd.bounds.ellipsoids.check import Evidence, Proof, conclude
from certgsvd.bounds.ellipsoids.prover import prove
from certgsvd.bounds.formula import describe
from certgsvd.bounds.growth import growth
from certgsvd.bounds.magnitudes import ranges_on
from certgsvd.bounds.result import LipschitzBound
from certgsvd.bounds.rules import Ranges
from certgsvd.bounds.witness_search import find_witness
from certgsvd.graph.custom import blame_rules
from certgsvd.graph.domain import EVERYWHERE, Domain
from certgsvd.graph.graph import Graph
from certgsvd.graph.network import Network
from certgsvd.graph.samples import require_unnormalized
from certgsvd.options import Effort, Method, Progress, choose, resolve_device, silent
from certgsvd.rigor.machine import standard_settings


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
    ranges = ranges_on(graph, domain)
    units = bound_units(graph, ranges, progress)
    proof, notes = upper_bound(graph, units, ranges, method, effort, seed, progress)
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


def upper_bound(
    graph: Graph,
    units: Sequence[Unit],
    ranges: Ranges,
    method: Method,
    effort: Effort,
    seed: int,
    progress: Progress,
) -> tuple[Proof, list[str]]:
    """The method's proof, and notes on where it fell back on a weaker one."""
    if method is Method.BLOCKS:
        return conclude(graph, units, {}, Evidence()), []
    if method is Method.SDP:
        from certgsvd.bounds.ellipsoids.sdp import prove_by_sdp

        return prove_by_sdp(graph, units, ranges, progress)
    return prove(graph, units, ranges, effort, seed, progress)
