"""A black box read as a classifier, from its outputs alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.errors import InputError
from certgsvd.core.options import Task
from certgsvd.options import choose


def require_plain_rule(outputs: Tensor, task: str | None, threshold: float | None) -> None:
    """Refuse outputs at the data whose reading as one class would be a guess."""
    if task is not None and choose(Task, task) is not Task.CLASSIFY:
        what = "several labels" if task == Task.MULTILABEL else "a regression"
        raise InputError(f"the attack changes one class; for {what}, use radius --task {task}")
    if task is not None or threshold is not None:
        return
    if outputs.shape[1] == 1:
        if len((outputs > 0).unique()) == 1:
            raise InputError(
                "the model's one output has the same sign on all the data; pass --threshold T if the class "
                "is 1 where it exceeds T, which is 0 for a logit"
            )
    elif ((outputs >= 0) & (outputs <= 1)).all() and not Decision.of(outputs, None).probabilities:
        raise InputError(
            "the model's outputs lie between 0 and 1 but do not sum to 1, like those of several labels; "
            "pass --task classify if the class is the largest"
        )


@dataclass(frozen=True)
class Decision:
    """One output means class 1 above `threshold`. Probabilities are read through their logarithms."""

    threshold: float
    probabilities: bool

    @staticmethod
    def of(outputs: Tensor, threshold: float | None) -> "Decision":
        """Judged from the outputs at the data. `probabilities` steers the search, but changes no class."""
        in_unit_range = bool(((outputs >= 0) & (outputs <= 1)).all())
        if outputs.shape[1] > 1:
            if threshold is not None:
                raise InputError("--threshold is for a model with one output; drop it")
            return Decision(0.0, in_unit_range and bool(((outputs.sum(1) - 1).abs() < 1e-2).all()))
        if threshold is None and in_unit_range:
            raise InputError(
                "the model's one output lies between 0 and 1 on all the data; pass --threshold 0.5 if it is "
                "a probability, or --threshold 0 if it is a logit. Class numbers alone cannot be used"
            )
        if threshold is not None and not math.isfinite(threshold):
            raise InputError(f"--threshold must be a finite number, not {threshold}")
        return Decision(threshold or 0.0, in_unit_range and 0 < (threshold or 0) < 1)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > self.threshold).long()

    def scores(self, outputs: Tensor) -> Tensor:
        """A score for each class, the largest for the predicted one."""
        if outputs.shape[1] == 1:
            level = torch.full_like(outputs, self.threshold)
            if self.probabilities:
                level, outputs = level.logit(), outputs.logit(2.0**-53)
            return torch.cat([level, outputs], 1)
        return outputs.clamp(min=2.0**-149).log() if self.probabilities else outputs
