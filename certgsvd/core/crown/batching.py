"""Groups rows and samples into chunks. No choice made here changes a bound, but for its last bits."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from certgsvd.core.crown.rows import Rows
from certgsvd.core.crown.windows import Live, Plan, Window, entries_of, plan_from
from certgsvd.core.graph.graph import Graph

Result = TypeVar("Result")

# The coefficients in a chunk of rows. A CPU is quickest when each thread's share stays in its cache.
CHUNK_ENTRIES = {"cpu": 2**18, "cuda": 2**23}
# A chunk of samples holds this many times more entries of nodes.
SAMPLE_ROOM = 5
# Dead neurons leave the matrices if a sample has so many rows, and a layer at most that share of live ones.
SPARSE_ROWS, SPARSE_SHARE = 16, 0.75
# A tile should give a sample about this many rows, and fill this share of a chunk.
TILE_ROWS, TILE_FILL = 4, 0.25


@dataclass(frozen=True)
class Neurons:
    """For each sample, the entries of a ReLU with the live ones first (B, size), and their number."""

    order: Tensor
    counts: list[int]

    @staticmethod
    def if_sparse(live: Tensor) -> "Neurons | None":
        """From a mask (B, size). On a GPU, one large product beats many small ones."""
        if live.is_cuda or live.sum() > SPARSE_SHARE * live.numel():
            return None
        return Neurons((~live).byte().argsort(dim=1, stable=True), live.sum(1).tolist())


def full_chunk(graph: Graph) -> int:
    return min(CHUNK_ENTRIES[graph.device.type] * torch.get_num_threads(), CHUNK_ENTRIES["cuda"])


def samples_at_once(graph: Graph, entries: int) -> int:
    return max(min(SAMPLE_ROOM * entries, CHUNK_ENTRIES["cuda"]) // sum(node.size for node in graph.nodes), 1)


def in_chunks(graph: Graph, count: int, run: Callable[[slice, int], Result]) -> list[Result]:
    """`run(samples, entries)` over all samples. Running out of memory halves both limits."""
    entries, results, done = full_chunk(graph), [], 0
    while done < count:
        most = samples_at_once(graph, entries)
        step = math.ceil((count - done) / math.ceil((count - done) / most))
        try:
            results.append(run(slice(done, done + step), entries))
            done += step
        except (torch.OutOfMemoryError, MemoryError):
            if entries == 1:
                raise
            entries //= 2
    return results


def chunks(
    graph: Graph,
    target: int,
    horizon: int,
    wanted: Tensor,
    live: Mapping[int, Neurons],
    entries: int,
    one_hot: bool,
) -> Iterator[tuple[Rows, Plan]]:
    """Chunks of about `entries` coefficients that cover the `wanted` rows (B, count), each with its plan.

    With `one_hot`, row i bounds the entry i modulo the target's size. Then a chunk's rows lie in one tile
    of the target's space, so that they share their windows.
    """
    total = int(wanted.sum())
    if not total:
        return
    sparse = live if total >= SPARSE_ROWS * len(wanted) else {}
    every = torch.arange(wanted.shape[1], device=wanted.device)
    for tile in _tiles(graph, target, horizon, total, len(wanted), entries) if one_hot else [None]:
        ids = every if tile is None else every.view(-1, *tile.space)[:, *tile.slices].flatten()
        plan = plan_from(graph, target, horizon, tile, sparse)
        relus = {part.relu for part in plan.arriving.values() if isinstance(part, Live)}
        for samples, places in _groups(wanted[:, ids], max(entries // _width(graph, plan), 1)):
            kept = {index: _live_entries(live[index], samples) for index in relus}
            yield Rows(samples, ids[places], wanted.shape[1], kept), plan


def _live_entries(neurons: Neurons, samples: Tensor) -> Tensor:
    return neurons.order[samples, : max(1, *(neurons.counts[sample] for sample in samples.tolist()))]


def _width(graph: Graph, plan: Plan) -> int:
    return max(entries_of(graph.nodes[index], part) for index, part in plan.parts.items())


def _tiles(
    graph: Graph, target: int, horizon: int, rows: int, samples: int, entries: int
) -> list[Window | None]:
    """The smallest tiles whose rows fill a chunk."""
    shape = graph.nodes[target].shape
    if len(shape) < 3 or shape[0] != 1:
        return [None]
    space, sides = shape[2:], [1] * (len(shape) - 2)

    def tile_at(start: tuple[int, ...]) -> Window:
        return Window(
            shape[1], space, start, tuple(map(min, map(sum, zip(start, sides, strict=True)), space))
        )

    for axis in itertools.cycle(range(len(space))):
        starts = [range(0, length, side) for length, side in zip(space, sides, strict=True)]
        count = math.prod(map(len, starts))
        plan = plan_from(graph, target, horizon, tile_at(tuple(along[len(along) // 2] for along in starts)))
        if count == 1:
            break
        if rows * _width(graph, plan) >= TILE_FILL * entries * count and rows >= TILE_ROWS * samples * count:
            return list(map(tile_at, itertools.product(*starts)))
        sides[axis] *= 2
    return [None]


def _groups(wanted: Tensor, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Samples (G,) and rows (G, R) that cover `wanted`, with G·R ≤ limit and like samples together."""
    counts, order = wanted.sum(1).sort(descending=True)
    ids = (~wanted).byte().argsort(dim=1, stable=True)
    needed, first = counts.tolist(), 0
    while first < len(needed) and needed[first]:
        samples = order[first : first + max(limit // needed[first], 1)]
        for part in ids[samples, : needed[first]].tensor_split(-(-needed[first] // limit), 1):
            yield samples, part
        first += len(samples)
