"""From a network to its certified GSVD."""

from typing import Any

from certgsvd.bounds.blocks import bound_units
from certgsvd.bounds.output import coordinate_gains
from certgsvd.decomposition.certified import GSVD
from certgsvd.decomposition.factors import from_gains
from certgsvd.decomposition.lift import check_slack
from certgsvd.errors import InputError
from certgsvd.graph.domain import EVERYWHERE, as_sample
from certgsvd.graph.network import Network
from certgsvd.options import DEFAULT_SLACK, Progress, resolve_device, silent

MAX_OUTPUTS = 2**13


def gsvd(
    network: Network,
    anchor: Any = None,
    *,
    slack: float = DEFAULT_SLACK,
    device: str = "auto",
    progress: Progress = silent,
) -> GSVD:
    """Prove f(x) = f(x₀) + UΣv(x) with ‖v(x)‖ = ‖x − x₀‖ and v injective, where x₀ is the anchor."""
    if network.output_size > MAX_OUTPUTS:
        raise InputError(
            f"U would be {network.output_size:,} on a side, past the limit of {MAX_OUTPUTS:,} outputs; "
            "decompose the model up to a narrower layer"
        )
    slack, shape = check_slack(slack), network.input_shape
    anchor = EVERYWHERE.middle(shape) if anchor is None else as_sample(anchor, shape, "the anchor")
    graph = network.graph.to(resolve_device(device))
    gains = coordinate_gains(graph, bound_units(graph, {}, progress), {})
    return GSVD(network, EVERYWHERE, anchor, from_gains(gains, slack), "gains")
