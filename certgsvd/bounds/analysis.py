"""From a network to a bracket on its Lipschitz constant."""

from certgsvd.bounds.blocks import bound_units, compose
from certgsvd.bounds.formula import describe
from certgsvd.bounds.output import block_ellipsoid
from certgsvd.bounds.result import LipschitzBound
from certgsvd.bounds.witness_search import find_witness
from certgsvd.graph.domain import EVERYWHERE
from certgsvd.graph.network import Network
from certgsvd.options import Effort, Progress, choose, resolve_device, silent


def lipschitz(
    network: Network,
    *,
    effort: str = Effort.BALANCED,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> LipschitzBound:
    """Prove lower ≤ sup ‖f(x) − f(x′)‖₂/‖x − x′‖₂ ≤ upper, rounding included."""
    graph = network.graph.to(resolve_device(device))
    units = bound_units(graph, {}, progress)
    upper = compose(units)[graph.output.index]
    witness = find_witness(graph, EVERYWHERE, choose(Effort, effort), seed, progress)
    if witness.slope > float(upper):
        raise AssertionError(f"the witness's slope {witness.slope} exceeds the bound {upper}")
    formula, ellipsoid = describe(graph, units), block_ellipsoid(graph, units)
    return LipschitzBound(network, EVERYWHERE, upper, "blocks", upper, formula, ellipsoid, witness)
