"""Keeps torch's global settings from changing a result or stopping a run, and leaves them as they were.

The default dtype is left alone, since users' models read it too: our code names every dtype.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.deterministic
from torch import backends

from certgsvd.core.errors import InputError

# torch gives a thread no share of an entrywise op that is smaller than this.
THREAD_SHARE = 2**15

CPU = torch.device("cpu")
# Once glibc has freed a block this large, it keeps smaller ones instead of faulting in fresh pages.
torch.empty(31 * 2**20, dtype=torch.uint8, device=CPU)
_callers_device: ContextVar[torch.device] = ContextVar("callers_device", default=CPU)


@contextlib.contextmanager
def standard_settings() -> Iterator[None]:
    """`repeatable`, with autograd and no autocast. As a decorator, it goes on every way in to a proof."""
    with (
        repeatable(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        _require_subnormals()
        _require_native_float64()
        yield


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """New tensors are on the CPU, float32 products are not shortened, and sums have a fixed order."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_KERNELS)
        if (device := torch.get_default_device()) != CPU:
            stack.callback(_callers_device.reset, _callers_device.set(device))
            stack.enter_context(CPU)
        yield


def callers_device() -> contextlib.AbstractContextManager[Any]:
    """Brings back the default device that `repeatable` replaced, for the user's own code."""
    device = _callers_device.get()
    return contextlib.nullcontext() if device == CPU else device


class _Kernels:
    """These settings are the process's, so the first run to start sets them and the last restores them."""

    def __init__(self) -> None:
        self._lock, self._runs, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._runs:
                with contextlib.ExitStack() as undo:
                    _fix_the_order_of_sums(undo)
                    _use_full_float32(undo)
                    self._undo = undo.pop_all()
            self._runs += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._runs -= 1
            if not self._runs:
                self._undo.close()


_KERNELS = _Kernels()


def _fix_the_order_of_sums(undo: contextlib.ExitStack) -> None:
    """Scattered sums and gradients then sort their terms, where CUDA would add them atomically."""
    undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    # A user's own model may hold an op that has no such kernel, which must not stop the run.
    torch.set_deterministic_debug_mode("warn")
    for owner, name, value in (
        # Filling each new tensor with NaN would cost a pass through memory.
        (torch.utils.deterministic, "fill_uninitialized_memory", False),
        (backends.cudnn, "benchmark", False),
    ):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _use_full_float32(undo: contextlib.ExitStack) -> None:
    """torch has old and new switches for TF32 and bfloat16, and reading an old one raises if they differ."""
    cudnn: Any = backends.cudnn
    mkldnn: Any = backends.mkldnn
    products = backends.cuda.matmul, mkldnn.matmul, mkldnn.conv
    # Undone in reverse, so `cudnn` comes back before the switches that inherit from it.
    for switch in (*products, cudnn.conv, cudnn.rnn, cudnn):
        undo.callback(_restore_precision, switch, switch.fp32_precision)
    for switch in products:
        switch.fp32_precision = "ieee"
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    # We do not use cuDNN, but torch.export reads its old switch.
    for precision in ("ieee", "tf32"):
        try:
            cudnn.allow_tf32  # noqa: B018
        except RuntimeError:
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = precision


def _restore_precision(switch: Any, precision: str) -> None:
    """A switch at "none" reads as its parent does, and goes on following it."""
    if switch.fp32_precision != precision:
        switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def _require_subnormals() -> None:
    """Each thread has its own setting, so the others' cannot be switched off from here."""
    least = torch.ones(THREAD_SHARE * torch.get_num_threads(), dtype=torch.int64).view(torch.float64)
    if not (least + least).view(torch.int64).all():
        raise InputError(
            "this process flushes subnormal numbers to zero, which would make the proofs unsound; remove "
            "any torch.set_flush_denormal(True), or import of a library built with -ffast-math, and restart"
        )


def _require_native_float64() -> None:
    if os.environ.get("CUBLAS_EMULATE_DOUBLE_PRECISION", "0") != "0" and torch.cuda.is_available():
        raise InputError(
            "CUBLAS_EMULATE_DOUBLE_PRECISION makes the GPU multiply float64 matrices in fixed point, whose "
            "rounding the proofs do not cover; unset it, and restart"
        )
