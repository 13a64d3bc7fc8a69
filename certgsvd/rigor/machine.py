"""Keeps torch's global settings from changing a proof or stopping a search."""

import contextlib
from collections.abc import Iterator

import torch

from certgsvd.errors import InputError

# torch gives a thread no share of an entrywise op that is smaller than this.
THREAD_SHARE = 2**15


@contextlib.contextmanager
def standard_settings() -> Iterator[None]:
    """With autograd and no autocast. As a decorator, it goes on every way in to a proof."""
    _require_subnormals()
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


def _require_subnormals() -> None:
    """Each thread has its own setting, so the others' cannot be switched off from here."""
    least = torch.ones(THREAD_SHARE * torch.get_num_threads(), dtype=torch.int64).view(torch.float64)
    if not (least + least).view(torch.int64).all():
        raise InputError(
            "this process flushes subnormal numbers to zero, which would make the proofs unsound; remove "
            "any torch.set_flush_denormal(True), or import of a library built with -ffast-math, and restart"
        )
