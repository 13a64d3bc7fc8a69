"""Tests that a sample's output owes nothing to the rest of its batch, to earlier runs or to chance."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from certgsvd.core.errors import InputError

Layer = TypeVar("Layer")

# A batch, the batch with another first sample, and the batch with only its first sample kept.
Trials = tuple[Tensor, Tensor, Tensor]


def trial_batches(shape: Sequence[int], dtype: torch.dtype, scale: float = 100.0) -> Trials:
    base, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    other = scale * other
    return base, torch.cat([other[:1], base[1:]]), torch.cat([base[:1], other[1:]])


def require_independent_samples(
    name: str,
    run: Callable[[Tensor], Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    takes_nan: bool = True,
) -> None:
    """Sharper than the replay: changing the other samples must not change one bit of a sample's output.

    `shape` is that of a batch of two or more. A NaN gets through what would hide a number, such as a ReLU
    that is off or a tiny factor.
    """
    base = run(trial_batches(shape, dtype)[0])
    for scale in (100.0, math.nan) if takes_nan else (100.0,):
        new_first, new_rest = map(run, trial_batches(shape, dtype, scale)[1:])
        if _differs(base[0], new_rest[0]).any() or _differs(base[1:], new_first[1:]).any():
            raise InputError(
                f"{name}: a sample's output depends on the rest of its batch, on chance or on earlier "
                "runs; remove what reorders or indexes axis 0, and any randomness or state"
            )


def first_mixing(results: Iterable[tuple[Layer, Any, Any, Any]]) -> Layer | None:
    """Of layers with their results for the trial batches, the first with an entry that two samples move."""
    for layer, base, new_first, new_rest in results:
        if (_differs(base, new_first) & _differs(base, new_rest)).any():
            return layer
    return None


def _differs(a: Any, b: Any) -> Any:
    """Two NaNs, which are unequal to themselves, count as the same."""
    return (a != b) & ((a == a) | (b == b))
