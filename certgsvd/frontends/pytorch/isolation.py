"""Runs users' code and torch's exporter without leaving a mark on the process."""

import contextlib
import io
import logging
import pickle
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic


@contextlib.contextmanager
def private_randomness(seed: int | None = None) -> Iterator[None]:
    """Restore the global generators of torch, NumPy and Python afterwards; seed them meanwhile if asked."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For running a model: silently, with private randomness, and with nothing compiled."""
    with private_randomness(), silence(), torch.compiler.set_stance("force_eager"), _new_memory_as_nan():
        yield


@contextlib.contextmanager
def _new_memory_as_nan() -> Iterator[None]:
    """By which the import finds a model that reads uninitialised memory."""
    settings: Any = torch.utils.deterministic
    before, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, True
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = before


def untraced_random_state() -> bytes:
    """The state of Python's and NumPy's generators, whose draws an export would take for constants."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drop logs, warnings and prints: a failed export dumps whole graphs on them."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(level)


def summary(error: BaseException) -> str:
    """The first line of an error from code that is not ours."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}".rstrip(":. ")
