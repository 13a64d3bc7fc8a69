"""The open subproblems of a search, from which the most urgent are taken in batches."""

import math

import torch
from torch import Tensor

Batch = dict[str, Tensor]

# Past this share of its memory the frontier gives out the deepest first, which keeps it from growing.
CROWDED = 0.4


def rows_in(batch: Batch, rows: Tensor | slice) -> Batch:
    return {key: value[rows] for key, value in batch.items()}


def joined(batches: list[Batch]) -> Batch:
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


class Frontier:
    """Each batch has a row for each subproblem, with its `clause`, `depth`, `bound` and `priority`.

    The least priority goes first. Rows stay in their slots, so taking a few costs little.
    """

    def __init__(self, first: Batch, memory: int) -> None:
        self._slots = {key: value.clone() for key, value in first.items()}
        self._used = torch.ones_like(first["clause"], dtype=torch.bool)
        self._room = memory // sum(value[0].nbytes for value in first.values())

    def __len__(self) -> int:
        return int(self._used.sum())

    @property
    def full(self) -> bool:
        return len(self) > self._room

    def column(self, key: str) -> Tensor:
        return self._slots[key][self._used]

    def put(self, batch: Batch) -> None:
        count, size = len(batch["clause"]), len(self._used)
        if (missing := len(self) + count - size) > 0:
            more = max(missing, size // 2)
            for key, value in self._slots.items():
                self._slots[key] = torch.cat([value, value.new_zeros(more, *value.shape[1:])])
            self._used = torch.cat([self._used, self._used.new_zeros(more)])
        slots = (~self._used).nonzero()[:count, 0]
        self._used[slots] = True
        for key, value in batch.items():
            self._slots[key][slots] = value

    def take(self, most: int) -> Batch:
        count = len(self)
        order = (
            -self._slots["depth"].double()
            if count > CROWDED * self._room
            else self._slots["priority"].double()
        )
        order = order.nan_to_num(0).masked_fill(~self._used, math.inf)
        slots = order.topk(min(most, count), largest=False).indices
        self._used[slots] = False
        return rows_in(self._slots, slots)

    def drop(self, clauses: Tensor) -> None:
        """Those of the clauses in a mask (C,)."""
        self._used &= ~clauses[self._slots["clause"]]
