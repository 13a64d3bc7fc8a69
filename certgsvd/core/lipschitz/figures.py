"""The figures that a report shows beside a Lipschitz bound, and their check from both sides."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal

import torch
from torch import Tensor

from certgsvd.core.certificate.schema import BlockFigures, Figures
from certgsvd.core.errors import ProofFailure
from certgsvd.core.graph import ops
from certgsvd.core.graph.evaluate import VALUE_RULES
from certgsvd.core.graph.graph import Graph, walk
from certgsvd.core.lipschitz.blocks import Unit, compose
from certgsvd.core.rigor.scalar import UpperBound, text_up

# Machines agree on a bound within this share, plus the second for each block,
ROUNDING, BLOCK_ROUNDING = 2.0**-21, 2.0**-28
# and on the witness's growth within one unit of the last of its three stored decimals.
GROWTH_ROUNDING = 1e-3


def figures_of(
    units: Sequence[Unit], proved: Mapping[int, UpperBound], growth: Mapping[int, float]
) -> Figures:
    """Every figure, unrounded. By node, `proved` holds bounds and `growth` the `witness_growth`."""
    places, blocks = {0: 0} | {unit.output: place for place, unit in enumerate(units, 1)}, []
    for unit in units:
        working = [node for node in unit.nodes if not isinstance(node.op, ops.Reshape)]
        bounds = unit.weights or (unit.bound,) * (bool(working) and len(unit.inputs) == 1)
        nodes = working[-1:] if unit.weights else working or unit.nodes[-1:]
        kinds = (n.op.kind if isinstance(n.op, ops.Activation) else type(n.op).__name__ for n in nodes)
        name = "+".join(dict.fromkeys(node.name for node in nodes))
        layer = next((node for node in nodes if hasattr(node.op, "weight")), nodes[0]).name
        block = BlockFigures(
            name=name,
            layer=None if layer == name else layer,
            op="attention" if len(unit.weights) == 3 else "+".join(dict.fromkeys(kinds)),
            inputs=[places[source] for source in unit.inputs],
            bounds=[str(bound.value) for bound in bounds],
            proved=str(proved[unit.output].value) if unit.output in proved else None,
            witness=growth.get(unit.output),
        )
        blocks.append(block)
    return Figures(block_bound=str(compose(units)[max(places)].value), blocks=blocks)


@torch.no_grad()
def witness_growth(graph: Graph, pair: Tensor) -> dict[int, float]:
    """log₁₀ of ‖Δnode‖/‖Δx‖ for the pair (2, *shape), by float64 evaluation, for each node that moves."""
    values = walk(graph, VALUE_RULES, pair.to(graph.device))
    decades = torch.stack([torch.dist(*value) for _, value in values]).log10()
    return {node: value for node, value in enumerate((decades - decades[0]).tolist()) if math.isfinite(value)}


def rounds_to(stated: str, found: str | None, blocks: int) -> bool:
    """Whether `stated` is the bound `found`, as some machine computes it, rounded up to six digits."""
    if found is None:
        return False
    if stated == text_up(Decimal(found)):
        return True
    share = ROUNDING + BLOCK_ROUNDING * blocks
    low, high = (text_up((UpperBound.of(found) * UpperBound.of(1 + s)).value) for s in (-share, share))
    return Decimal(low) <= Decimal(stated) <= Decimal(high)


def check_figures(stated: Figures, found: Figures) -> None:
    """ProofFailure unless each stated figure is the one found. Names are labels, and are not compared."""
    count = len(found.blocks)
    if len(stated.blocks) != count or not rounds_to(stated.block_bound, found.block_bound, count):
        raise ProofFailure("its block bound is not the model's")
    for said, own in zip(stated.blocks, found.blocks, strict=True):
        growth = math.inf if own.witness is None else own.witness
        if not (
            (said.op, said.inputs, len(said.bounds)) == (own.op, own.inputs, len(own.bounds))
            and all(rounds_to(*pair, 1) for pair in zip(said.bounds, own.bounds, strict=True))
            and (said.proved is None or rounds_to(said.proved, own.proved, count))
            and (said.witness is None or abs(said.witness - growth) <= GROWTH_ROUNDING)
        ):
            raise ProofFailure(f"its figures for layer '{own.name}' are not the model's")
