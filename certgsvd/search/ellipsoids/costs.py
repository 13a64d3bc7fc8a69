"""A checking pass's cost: float64 operations at a matrix product's pace, and matrix entries held."""

import math
from dataclasses import dataclass

from certgsvd.core.ellipsoids.relaxation import Relaxation, Section, relax
from certgsvd.core.ellipsoids.stages import Nodes, Stage
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.ops import Conv
from certgsvd.search.cost import node_cost

# The passes over a matrix that a stage makes besides its products, for each entry.
ENTRY_WORK = 1200
# Python's share of a stage.
STAGE_WORK = 6e7


@dataclass(frozen=True)
class Cost:
    work: float = 0.0
    entries: float = 0.0


def check_cost(relaxation: Relaxation, continues: bool = False) -> Cost:
    """With `continues`, the section takes over a full matrix from the nodes before it."""
    work = sum(map(_frequency_work, relaxation.frequency_stages))
    if relaxation.handover and relaxation.dense_stages:
        stage = relaxation.dense_stages[0]
        source, outputs = stage.sources[0], _entries(stage.after)
        work += source.size * outputs * (2 * outputs + 4 * source.shape[1])
    rank = math.inf if continues else None
    for stage in relaxation.dense_stages:
        own, rank = _dense_work(stage, rank)
        work += own
        rank = math.inf if relaxation.handover and stage.sector is None else rank
    return Cost(work, relaxation.largest_matrix(continues))


def anchored_cost(graph: Graph) -> Cost:
    """Of one dense pass through the whole graph, as an anchored ellipsoid makes it."""
    return check_cost(relax(graph, Section(0, 0, graph.output.index), {}), continues=True)


def _entries(nodes: Nodes) -> int:
    return sum(node.size for node in nodes)


def _sector_work(inputs: float, kept: float) -> float:
    return inputs**3 / 3 + inputs**2 * kept + 2 * inputs * kept**2


def _dense_work(stage: Stage, rank: float | None) -> tuple[float, float]:
    """The stage's work, and the columns of the factor after it: infinity for a full matrix."""
    sources, outputs = _entries(stage.sources), _entries(stage.after)
    push = 4 * sum(map(node_cost, stage.linear))
    fresh = stage.sources[-1].size
    factored = min(fresh, outputs) * push + ENTRY_WORK / 4 * fresh * outputs
    squared = 2 * fresh * outputs**2 + ENTRY_WORK * outputs**2
    work, restarts = STAGE_WORK, rank is None
    if stage.sector is not None and rank is not None:
        inputs = stage.operand.size
        restarts = stage.sector.op.center is None and len(stage.sources) == 1
        if rank < math.inf:
            work += 2 * rank**2 * inputs + ENTRY_WORK / 4 * rank * inputs
            if not restarts:
                return work + _sector_work(rank, outputs) + rank * push + factored + squared, math.inf
        else:
            work += _sector_work(inputs, 0 if restarts else sources) + ENTRY_WORK * inputs**2
    if restarts:
        return (work + factored, fresh) if fresh < outputs else (work + factored + squared, math.inf)
    return work + (sources + outputs) * push + ENTRY_WORK * max(sources, outputs) ** 2, math.inf


def _frequency_work(stage: Stage) -> float:
    before, sources, outputs = (
        sum(n.shape[1] for n in part) for part in (stage.before, stage.sources, stage.after)
    )
    blocks, fine = (math.prod(part[0].shape[2:]) / 2 + 2 for part in (stage.before, stage.sources))
    work = STAGE_WORK
    if stage.sector is not None:
        kept = 0 if stage.sector.op.center is None else sources
        work += blocks * (4 * _sector_work(stage.operand.shape[1], kept) + 2 * ENTRY_WORK * before**2)
    weights = [node.op.weight for node in stage.linear if isinstance(node.op, Conv)]
    push = sum(8 * w.shape[0] * w.shape[1] * (sources + outputs) + 4 * w.numel() for w in weights)
    return work + fine * (push + ENTRY_WORK * max(sources, outputs) ** 2)
