"""The limits on a model's size, which a small file or a mistyped shape could otherwise pass by far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from certgsvd.core.errors import UnsupportedModel

# Entries of one tensor, or of one table that a lowering makes, such as a pool's windows.
MAX_TENSOR_SIZE = 2**28
# Entries of all tensors together, and of all weights, each counted as often as it is used.
MAX_TOTAL_SIZE = 2**32
MAX_NODES = 2**19


def check_size(layer: str, shape: Sequence[int], limit: int = MAX_TENSOR_SIZE) -> None:
    if min(shape, default=1) < 1 or math.prod(shape) > limit:
        raise UnsupportedModel(
            layer,
            f"a tensor of shape {tuple(shape)} is empty or past the limit of {limit:,} entries; "
            "check --input-shape",
        )


@dataclass
class Budget:
    """What a model has used so far. Its shapes are those for a batch of `samples`.

    A front end first charges a budget of its own with the shapes that it can tell in advance, so as to refuse
    before it allocates. The builder's budget then catches what those shapes did not show.
    """

    samples: int = 1
    _entries: int = 0
    _weights: int = 0

    def compute(self, layer: str, shape: Sequence[int]) -> None:
        """A tensor that depends on the input."""
        self._charge(layer, shape, MAX_TENSOR_SIZE * self.samples, self.samples)

    def fold(self, layer: str, shape: Sequence[int], operand_entries: int) -> None:
        """A constant that is worked out from others. It may be as large as they are."""
        self._charge(layer, shape, max(MAX_TENSOR_SIZE, operand_entries), 1)

    def weigh(self, layer: str, entries: int) -> None:
        """One use of a constant on a computed tensor."""
        self._weights += entries
        _check_total(layer, "weights", self._weights)

    def _charge(self, layer: str, shape: Sequence[int], limit: int, samples: int) -> None:
        if 0 not in shape:
            check_size(layer, shape, limit)
            self._entries += math.prod(shape) // samples
            _check_total(layer, "tensors", self._entries)


def _check_total(layer: str, kind: str, entries: int) -> None:
    if entries > MAX_TOTAL_SIZE:
        raise UnsupportedModel(
            layer,
            f"up to here the model's {kind} are past the limit of {MAX_TOTAL_SIZE:,} entries in all; "
            "check --input-shape, or end the model earlier",
        )
