"""Settings that every command shares. Imports nothing heavy, so that --help is quick."""

from __future__ import annotations

import math
import numbers
import time
from enum import StrEnum
from typing import TYPE_CHECKING, Literal, TypeVar

from certgsvd.core.errors import InputError

if TYPE_CHECKING:
    import torch


DEFAULT_SLACK = 0.1
DEFAULT_RADII = (0.001, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0)
DEFAULT_HELD_OUT = 0.2
DEFAULT_GAP = 0.001
# For constants and derivatives below `thorough`. A smooth model takes far longer for each further digit.
COARSE_GAP = 0.01
# Default budgets: for the whole ascent of `estimate`, and for each sample of `guided_attack`.
ASCENT_QUERIES, ATTACK_QUERIES = 100_000, 20_000

# A requirement is refuted where a witness or a counterexample shows it false.
Verdict = Literal["proved", "refuted", "not proved"]

Choice = TypeVar("Choice", bound=StrEnum)


class Effort(StrEnum):
    FAST = "fast"
    BALANCED = "balanced"
    THOROUGH = "thorough"

    @property
    def rungs(self) -> list[Effort]:
        """The efforts up to this one. Each repeats the work of those below it, so it never finds less."""
        return list(Effort)[: list(Effort).index(self) + 1]


class Method(StrEnum):
    ELLIPSOID = "ellipsoid"
    BLOCKS = "blocks"
    SDP = "sdp"


class Construction(StrEnum):
    ELLIPSOID = "ellipsoid"
    GAINS = "gains"


class Objective(StrEnum):
    LARGEST = "largest"
    VOLUME = "volume"


class Engine(StrEnum):
    NATIVE = "native"
    AUTO_LIRPA = "auto-lirpa"


def choose(choices: type[Choice], name: str) -> Choice:
    if name not in list(choices):
        raise InputError(f"unknown {choices.__name__.lower()} {name!r}: choose from {', '.join(choices)}")
    return choices(name)


def norm_key(norm: float) -> Literal["1", "2", "inf"]:
    """The norm as certificates and JSON give it."""
    return "1" if norm == 1 else "2" if norm == 2 else "inf"


def checked_number(number: float, option: str) -> float:
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= number < math.inf:
        raise InputError(f"{option} must be a finite number, 0 or more, not {number!r}")
    return float(number)


def checked_count(count: int, option: str) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"{option} must be a whole number, 1 or more, not {count!r}")
    return int(count)


def checked_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise InputError(f"--timeout must be a positive number of seconds, not {timeout!r}")
    return float(timeout)


def deadline_after(timeout: float) -> float:
    """By the clock `time.monotonic`."""
    return time.monotonic() + checked_timeout(timeout)


def gap_for(gap: float | None, effort: Effort, timed: bool) -> float:
    """Where splitting for a constant or for derivatives stops."""
    if gap is not None:
        return checked_number(gap, "--gap")
    return DEFAULT_GAP if timed or effort is Effort.THOROUGH else COARSE_GAP


def resolve_device(name: str) -> torch.device:
    import torch

    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"unknown device {name!r}: choose from auto, cpu, cuda")
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise InputError("torch sees no CUDA device: use --device cpu")
    return torch.device("cpu")
