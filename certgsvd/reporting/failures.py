"""What to do about a requirement that is not proved: spend more effort, or train the model."""

import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.analyses.radius.result import Radii
from certgsvd.core.options import Task
from certgsvd.frontends.sources import names_onnx
from certgsvd.options import Effort, Verdict, choose
from certgsvd.reporting.advice import LOOSE_GAP

# The options of a command, or the keys of a gate's model, that `harden` takes too.
SHARED = (
    *("weights", "input_shape", "mean", "std", "untrained", "trust_pickle", "input", "fix", "output_name"),
    *("label_column", "scale", "layout", "box"),
)
WEIGHTS = "hardened.safetensors"
REFUTED = "No effort can prove it: the model itself falls short."
IN_L2 = " Training is in L2, for a figure that implies this one."


@dataclass(frozen=True)
class Subject:
    """The model and data of a requirement, by the options that named them. Without them, placeholders."""

    options: Mapping[str, Any] = field(default_factory=dict)

    def hardening(self, goal: list[str], certifies_samples: bool) -> str:
        """The last sentence of some advice, which ends in a command."""
        model, start = self.options.get("model", "MODEL"), "To train it for this, run"
        options = {key: self.options.get(key) for key in SHARED}
        if names_onnx(Path(model)) or model.lower().endswith(".pt2"):
            start = "To train the PyTorch model behind it for this, run"
            model, options["weights"] = "FILE.py:FACTORY", "CHECKPOINT"
            options["input_shape"] = options["input_shape"] or "SHAPE"
        # The requirement's own samples must stay out of training.
        options["held_out"] = self.options.get("data") if certifies_samples else None
        words = [word for key, value in options.items() for word in _option(key, value)]
        return f"{start}: certgsvd harden {shlex.join([model, 'TRAINING_DATA', *words, *goal])} -o {WEIGHTS}"


def on_bound(bound: LipschitzBound, limit: float, verdict: Verdict, effort: str, subject: Subject) -> str:
    """Advice on a failed requirement that the constant is at most `limit`."""
    # Only splitting the domain takes a bound down by decades.
    said = on_effort(verdict, effort, far=not bound.leaves and bound.upper > LOOSE_GAP * limit)
    sizes = {2: 1, 1: bound.network.output_size, math.inf: bound.network.graph.input.size}
    goal = ["--max", _figure(limit / math.sqrt(sizes[bound.norm]))]
    return f"{said}{IN_L2 * (bound.norm != 2)} {subject.hardening(goal, False)}" if limit else said


def on_radii(
    radii: Radii, eps: float, most_wrong: int, verdict: Verdict, effort: str, subject: Subject
) -> str:
    """Advice on a failed requirement of radii of `eps`, which allows so many misclassified samples."""
    if int((~radii.correct).sum()) > most_wrong:
        return (
            "No effort can prove it: too many samples are misclassified. Check the labels and the inputs' "
            "units, or train the model for accuracy first."
        )
    reach = eps if radii.norm == 2 else eps * math.sqrt(radii.network.graph.input.size)
    if radii.rule.tolerance:
        goal = ["--task", "regression", "--max", _figure(radii.rule.tolerance / reach)]
    else:
        goal = ["--task", "multilabel"] * (radii.rule.task == Task.MULTILABEL) + ["--eps", _figure(reach)]
    return f"{on_effort(verdict, effort)}{IN_L2 * (radii.norm != 2)} {subject.hardening(goal, True)}"


def note(requirement: object, verdict: Verdict, advice: Callable[[Subject], str]) -> str:
    """For a certificate, whose report then shows the advice. It leaves out the paths of this machine."""
    return f"The requirement {requirement} is {verdict}. {advice(Subject())}"


def on_effort(verdict: Verdict, effort: str, far: bool = False, timed: bool = False) -> str:
    """`timed` says that a timeout took the effort's place."""
    if verdict == "refuted":
        return REFUTED
    if timed:
        return "A longer timeout may decide it."
    if far:
        return f"More effort is unlikely to decide it: the bound is over {LOOSE_GAP} times the limit."
    if choose(Effort, effort) is Effort.THOROUGH:
        return "The highest effort has not decided it."
    return "A higher effort may decide it."


def _figure(number: float) -> str:
    return f"{number:.12g}"


def _option(key: str, value: Any) -> list[str]:
    name = f"--{key.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return [name] * bool(value)
    if key == "fix":
        entries = map("=".join, value.items()) if isinstance(value, Mapping) else value
        return [word for entry in entries for word in (name, entry)]
    if isinstance(value, list | tuple):
        parts = list(map(_figure, value))
        return [name, *parts] if key == "box" else [name, ",".join(parts)]
    return [name, _figure(value) if isinstance(value, float) else str(value)]
