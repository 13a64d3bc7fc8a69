"""A requirement's question about radii, with all that it left to the model settled."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from certgsvd.analyses.radius.defaults import arithmetic_for, rule_for
from certgsvd.analyses.radius.samples import gathered
from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.errors import InputError
from certgsvd.core.options import Arithmetic, Task
from certgsvd.frontends.data import Samples
from certgsvd.frontends.labels import as_labels
from certgsvd.gate import vacuity
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.requirements import OnRadii


@dataclass(frozen=True, eq=False)
class Question:
    """`task` and `threshold` are as they were given, and `rule` is what they come to."""

    x: Tensor
    labels: Tensor | None
    classes: tuple[str, ...] | None
    norm: str
    arithmetic: Arithmetic
    task: str | None
    threshold: float | None
    rule: DecisionRule

    @staticmethod
    def of(terms: OnRadii, candidate: Candidate) -> "Question":
        if candidate.x is None:
            raise InputError('this requirement needs samples; add data = "FILE" to the model\'s table')
        task = terms.task or candidate.task
        unlabelled = terms.ignore_labels or task == Task.REGRESSION
        network, y = candidate.network, None if unlabelled else candidate.y
        samples = gathered(network, Samples(candidate.x, y, candidate.classes), None, candidate.domain)[1]
        x, y = samples.x, samples.y
        if not unlabelled:
            vacuity.require_labels(y, "the requirement's ignore_labels")
        threshold = candidate.threshold if terms.threshold is None else terms.threshold
        tolerance = terms.output_tolerance or candidate.output_tolerance
        rule = rule_for(network, task, threshold, x, y is not None, strict=True, tolerance=tolerance)
        multilabel = rule.task == Task.MULTILABEL
        labels = None if y is None else as_labels(y, len(x), network.output_size, multilabel=multilabel)
        arithmetic = arithmetic_for(network, terms.arithmetic)
        return Question(x, labels, samples.classes, terms.norm, arithmetic, task, threshold, rule)

    @property
    def options(self) -> dict[str, Any]:
        """As `radius` takes them."""
        given = {key: vars(self)[key] for key in ("norm", "arithmetic", "task", "threshold")}
        return given | {"tolerance": self.rule.tolerance}
