"""Jacobians by finite differences. A probe is one query, moved along one direction from a centre."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.blackbox.queries import CALL_ENTRIES
from certgsvd.core.graph.ops import Shape

# A probe moves each entry by about this share of the data's spread: far above float32's rounding.
PROBE_SHARE = 2e-3
# How many doublings of that are tried, and how far the slopes of two neighbours may differ.
DOUBLINGS, SMOOTH_ENOUGH = 8, 0.25
# Longer axes are cut into pieces of this length, so that a table of their cosines stays small.
LONGEST_COSINE = 1024


@dataclass(frozen=True, eq=False)
class Directions:
    """`count` orthonormal rows, in chunks. No entry of them is larger than `peak`."""

    count: int
    chunks: Callable[[], Iterable[Tensor]]
    peak: Tensor | float

    @staticmethod
    def of(rows: Tensor) -> "Directions":
        return Directions(len(rows), lambda: [rows], rows.abs().amax(0))


class Cosines:
    """The cosine basis of a sample, smoothest first: its start says more about an image than some pixels."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        frequencies = [torch.arange(length) % LONGEST_COSINE for length in shape]
        total = functools.reduce(lambda a, b: (a[:, None] + b).flatten(), frequencies)
        self.order = total.argsort(stable=True)
        self.peak = math.prod(math.sqrt(min(2 / _shortest_piece(length), 1)) for length in shape)

    def smoothest(self, count: int) -> Directions:
        return self._directions(self.order[:count])

    def random(self, count: int, generator: torch.Generator) -> Directions:
        return self._directions(torch.randperm(self.size, generator=generator)[:count])

    def _directions(self, chosen: Tensor) -> Directions:
        def chunks() -> Iterator[Tensor]:
            for part in chosen.split(max(CALL_ENTRIES // self.size, 1)):
                places = zip(torch.unravel_index(part, self.shape), self.shape, strict=True)
                factors = [_cosines(place, length, self.dtype) for place, length in places]
                yield functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), factors)

        return Directions(len(chosen), chunks, self.peak)


def _shortest_piece(length: int) -> int:
    return length % LONGEST_COSINE or LONGEST_COSINE


def _cosines(places: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    if length <= LONGEST_COSINE:
        return _cosine_table(length, dtype)[places]
    rows = torch.zeros(len(places), length, dtype=dtype)
    for row, place in zip(rows, places.tolist(), strict=True):
        piece = row[place - place % LONGEST_COSINE :][:LONGEST_COSINE]
        piece.copy_(_cosine_table(len(piece), dtype)[place % LONGEST_COSINE])
    return rows


@functools.lru_cache(maxsize=8)
def _cosine_table(length: int, dtype: torch.dtype) -> Tensor:
    steps = torch.arange(length, dtype=torch.float64)
    table = (steps[:, None] * (steps + 0.5) * (math.pi / length)).cos()
    return (table / table.norm(dim=1, keepdim=True)).to(dtype)


def probe_length(x: Tensor) -> float:
    """How far a probe moves, for flat samples `x`. A large offset raises it above that offset's rounding."""
    spread = max(float(x.std(correction=0)), float(x.square().mean().sqrt()) / 16) or 1.0
    return PROBE_SHARE * spread * math.sqrt(x.shape[1])


def smooth_length(
    function: Callable[[Tensor], Tensor], x: Tensor, outputs: Tensor, least: float, box: tuple[Tensor, Tensor]
) -> float:
    """The shortest probe whose slopes its double confirms, from DOUBLINGS queries a sample.

    It is longer than `least` for a model that rounds coarsely, such as a quantised one.
    """
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    headings, lengths = noise / noise.norm(dim=1, keepdim=True), [least * 2**k for k in range(DOUBLINGS)]
    slopes = torch.stack(
        [(function((x + n * headings).clamp(*box)) - outputs).flatten() / n for n in lengths]
    )
    slopes = slopes.nan_to_num(0, 0, 0)
    roughness = (slopes.diff(dim=0).norm(dim=1) / slopes[1:].norm(dim=1)).nan_to_num(math.inf)
    return lengths[int(roughness.clamp(min=SMOOTH_ENOUGH).argmin())]


def jacobian(
    function: Callable[[Tensor], Tensor],
    point: Tensor,
    directions: Directions,
    length: float,
    box: tuple[Tensor, Tensor],
) -> Tensor:
    """The Jacobian near a flat point, projected on the directions, from `directions.count + 1` queries.

    Every query lies in the box: the centre steps inside, so that no probe needs clipping.
    """
    low, high = box
    room = ((high - low) / 2).clamp(max=length * directions.peak)
    centre = point.clamp(low + room, high - room).clamp(low, high)
    base = function(centre[None])
    total = point.new_zeros(base.shape[1], len(point))
    for rows in directions.chunks():
        slopes = (function(centre.add(rows, alpha=length).clamp_(low, high)) - base) / length
        total += slopes.nan_to_num(0, 0, 0).T.to(rows) @ rows
    return total
