"""The arithmetic and the decision rule that the user meant, or a refusal where they would be a guess."""

import math
import numbers

import torch
from torch import Tensor

from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.errors import InputError
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic, Task
from certgsvd.core.radii.classifier import Classifier
from certgsvd.options import choose
from certgsvd.search.radii import outputs

HALF_TYPES = {torch.float16: Arithmetic.FLOAT16, torch.bfloat16: Arithmetic.BFLOAT16}
# Fewer samples need not show both classes, so random inputs of their size are tried too.
TELLING_SAMPLES, RANDOM_INPUTS = 16, 256

BY_THRESHOLD = "pass --threshold T if the class is 1 where it exceeds T, or --task regression --tolerance D"
BY_TASK = (
    "pass --task multilabel if each is a label of its own, with --threshold T unless they are logits or "
    "sigmoids, --task classify if the class is the largest, or --task regression --tolerance D"
)


def arithmetic_for(network: Network, given: str | None) -> Arithmetic:
    """The given arithmetic, or else that of the model's coarsest type. Float32 covers float64 too."""
    if given is not None:
        return choose(Arithmetic, given)
    half = [arithmetic for dtype, arithmetic in HALF_TYPES.items() if dtype in network.dtypes]
    if len(half) > 1:
        raise InputError(
            "the model computes in both float16 and bfloat16, which no arithmetic covers; convert it to one "
            "type, or pass --arithmetic real"
        )
    return half[0] if half else Arithmetic.FLOAT32


def rule_for(
    network: Network,
    task: str | None,
    threshold: float | None,
    x: Tensor,
    labelled: bool,
    strict: bool = False,
    tolerance: float | None = None,
) -> DecisionRule:
    """The rule that `task`, `threshold` and `tolerance` state, completed where the outputs leave no doubt.

    With `strict`, as for a requirement, only the labels or the samples can show that one output is a logit.
    """
    graph, single = network.graph, network.output_size == 1
    chosen = Task.CLASSIFY if task is None else choose(Task, task)
    if chosen is Task.REGRESSION or tolerance is not None:
        return _regression_rule(chosen, threshold, tolerance, labelled)
    if threshold is not None:
        if not _is_finite(threshold):
            raise InputError(f"--threshold must be a finite number, not {threshold!r}")
        threshold = float(threshold) + 0.0  # −0 is the same rule
    elif chosen is Task.MULTILABEL:
        if not outputs.has_usual_threshold(graph):
            raise InputError("the model's outputs are neither logits nor sigmoids; pass --threshold T too")
        threshold = outputs.usual_threshold(graph)
    elif single or task is None:
        if problem := outputs.doubt(graph):
            raise InputError(f"{problem}; {BY_THRESHOLD if single else BY_TASK}")
        threshold = outputs.usual_rule(graph).threshold
        if threshold == 0 and task is None and not labelled:
            _require_both_signs(network, x, strict)
    rule = DecisionRule(task=Task(chosen).value, threshold=threshold)
    Classifier.of(graph, rule, Arithmetic.REAL)  # It refuses a rule that does not fit the outputs.
    if threshold is not None and outputs.never_crosses(graph, threshold):
        raise InputError(
            f"no output of the model ever crosses {threshold:g}, so every radius would be infinite; "
            "give a --threshold within the outputs' range"
        )
    return rule


def _is_finite(number: object) -> bool:
    return isinstance(number, numbers.Real) and not isinstance(number, bool) and math.isfinite(number)


def _regression_rule(
    task: Task, threshold: float | None, tolerance: float | None, labelled: bool
) -> DecisionRule:
    if task is not Task.REGRESSION:
        raise InputError("--tolerance is for a regression; add --task regression")
    if tolerance is None:
        raise InputError("a regression needs --tolerance D, the most that an output may move")
    if not _is_finite(tolerance) or tolerance <= 0:
        raise InputError(f"--tolerance must be a positive number, not {tolerance!r}")
    if threshold is not None:
        raise InputError("a regression has no classes; drop --threshold")
    if labelled:
        raise InputError("a regression's outputs are held to their own values at each sample; give no labels")
    return DecisionRule(task="regression", threshold=None, tolerance=float(tolerance))


@torch.no_grad()
def _require_both_signs(network: Network, x: Tensor, strict: bool) -> None:
    """Without labels, nothing else tells a logit from the output of a regression."""
    if len(x) < TELLING_SAMPLES and not strict and not outputs.is_far_from_zero(network.graph, x):
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(RANDOM_INPUTS, *x.shape[1:], dtype=x.dtype, generator=generator)
        x = torch.cat([x, noise * x.abs().amax(0).clamp(min=1)])
    seen: set[bool] = set()
    for part in x.split(TELLING_SAMPLES):
        seen.update((network(part)[:, 0] > 0).tolist())
        if len(seen) == 2:
            return
    raise InputError(
        "the model's one output has the same sign on every sample, like that of a regression; "
        f"give labels, or {BY_THRESHOLD}"
    )
