"""The choices that are part of a claim. Imports nothing heavy, so that --help is quick."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import StrEnum

# Called with what is being done, and the share of it that is finished.
Progress = Callable[[str, float], None]

# A matrix has the same operator norm as its transpose has in the dual.
DUAL_NORMS = {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}


class Arithmetic(StrEnum):
    """The execution that a radius covers, beside the real-valued function."""

    FLOAT32 = "float32"
    TF32 = "tf32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    REAL = "real"


class Task(StrEnum):
    CLASSIFY = "classify"
    MULTILABEL = "multilabel"
    REGRESSION = "regression"


def silent(task: str, done: float) -> None:
    """The Progress that shows nothing."""
