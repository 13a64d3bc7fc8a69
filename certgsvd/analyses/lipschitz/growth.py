"""How bound and witness grow through the layers, and which of those figures a certificate stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import torch
from torch import Tensor

from certgsvd.analyses.lipschitz.formula import block_growth, cuts
from certgsvd.core.certificate.schema import BlockFigures, Figures
from certgsvd.core.graph.graph import Graph
from certgsvd.core.lipschitz.blocks import unit_nodes
from certgsvd.core.lipschitz.figures import GROWTH_ROUNDING, witness_growth
from certgsvd.core.rigor.scalar import UpperBound, text_up

MOST_LAYERS = 48
# The witness's growth is stored where it survives a change of the pair that is far above rounding.
PERTURBATION = 2.0**-44


@dataclass(frozen=True)
class Layer:
    """log₁₀ of how much further than the input one tensor moves. None where it is not known or is 0."""

    name: str
    blocks: float | None
    bound: float | None
    witness: float | None


def growth(blocks: Sequence[BlockFigures]) -> list[Layer]:
    """One entry for each of some tensors that every path goes through, ending with the output."""
    by_rules, layers = block_growth(blocks), []
    for place in _plotted(blocks):
        block = blocks[place - 1]
        bound = UpperBound.of(block.proved or 0)
        rules = by_rules[place] if by_rules[place] > -torch.inf else None
        layers.append(
            Layer(block.layer or block.name, rules, bound.log10 if bound.value else None, block.witness)
        )
    return layers


def stored_figures(found: Figures, graph: Graph, pair: Tensor) -> Figures:
    """The figures in their printed digits, with growth only where it is plotted and any machine agrees."""
    noise = torch.randn(pair.shape, dtype=pair.dtype, generator=torch.Generator().manual_seed(0))
    again = witness_growth(graph, pair + PERTURBATION * noise * pair.abs().max().clamp(min=1))
    plotted, blocks = set(_plotted(found.blocks)), []
    for place, (block, nodes) in enumerate(zip(found.blocks, unit_nodes(graph), strict=True), 1):
        shown, witness = place in plotted, block.witness
        steady = (
            witness is not None and abs(witness - again.get(nodes[-1].index, torch.inf)) < GROWTH_ROUNDING / 4
        )
        rounded = {
            "bounds": [text_up(Decimal(bound)) for bound in block.bounds],
            "proved": text_up(Decimal(block.proved)) if shown and block.proved else None,
            "witness": round(witness, 3) if witness is not None and shown and steady else None,
        }
        blocks.append(block.model_copy(update=rounded))
    return Figures(block_bound=text_up(Decimal(found.block_bound)), blocks=blocks)


def _plotted(blocks: Sequence[BlockFigures]) -> list[int]:
    places = [place for place in sorted(cuts(blocks)) if blocks[place - 1].op != "Reshape"]
    return places[::-1][:: max(-(-len(places) // MOST_LAYERS), 1)][::-1]
