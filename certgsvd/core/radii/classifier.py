"""A network read as a classifier: its logits, and the margins that keep a decision (lemma `decision`)."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor

from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.errors import InputError
from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.graph.graph import Graph, Node
from certgsvd.core.graph.ops import Activation, Affine, Reshape, Softmax
from certgsvd.core.graph.precision import PRECISIONS
from certgsvd.core.options import Arithmetic, Task
from certgsvd.core.rigor.rounding import LIBM_ERROR, down, up

# Logits this far apart stay in order through a float32 softmax or sigmoid.
SQUASHED_MARGIN = 2.0**-10
# The lemma follows a sigmoid this far from its threshold.
LARGEST_SIGMOID_MARGIN = 0.25
# One sample's margins are a matrix of about this side.
MOST_CLASSES = 2**13
# Logits that differ by less than this, relatively, may swap between machines.
TIE = 1e-9
# Machines may disagree on a regression's output by these shares of the tolerance and of the output itself.
OF_TOLERANCE, OF_OUTPUT = 2.0**-20, 2.0**-40

Decision = int | list[int] | list[float]


@dataclass(frozen=True, eq=False)
class Classifier:
    """`graph` ends at the logits: before a trailing softmax or sigmoid, and less any threshold.

    A decision holds, exactly and in `arithmetic`, where each of its margins exceeds its `least_margins`.
    """

    graph: Graph
    rule: DecisionRule
    arithmetic: Arithmetic
    least_margin: float

    @staticmethod
    def of(graph: Graph, rule: DecisionRule, arithmetic: Arithmetic) -> "Classifier":
        _require_fit(rule, graph.output.size)
        if rule.tolerance is not None:
            return Regressor(graph, rule, arithmetic, math.inf, rule.tolerance)
        last, threshold = last_computed(graph), rule.threshold
        margin = (
            0.0 if arithmetic == Arithmetic.REAL else max(SQUASHED_MARGIN, 64 * PRECISIONS[arithmetic].unit)
        )
        if threshold is None:
            if keeps_order(last):
                return Classifier(graph.up_to(last.inputs[0]), rule, arithmetic, margin)
            return Classifier(graph, rule, arithmetic, 0.0)
        if is_sigmoid(last) and 0 < threshold < 1:
            level, margin = math.log(threshold / (1 - threshold)), margin / (4 * threshold * (1 - threshold))
            if margin <= LARGEST_SIGMOID_MARGIN:
                margin += 0.0 if threshold == 0.5 else LIBM_ERROR * (1 + abs(level))
                return Classifier(_lowered(graph.up_to(last.inputs[0]), level), rule, arithmetic, margin)
        return Classifier(_lowered(graph, threshold), rule, arithmetic, 0.0)

    @property
    def margin_count(self) -> int:
        """One for each rival class or, with a threshold, for each output."""
        return self.graph.output.size - (self.rule.threshold is None)

    def can_give(self, decision: Decision) -> bool:
        outputs = self.graph.output.size
        if self.rule.task == Task.MULTILABEL:
            return _is_row(decision, outputs, int) and set(decision) <= {0, 1}
        return isinstance(decision, int) and 0 <= decision < max(outputs, 2)

    def predict(self, x: Tensor) -> Tensor:
        """The decision on each float64 sample: classes (batch,), or several labels (batch, outputs)."""
        return self.predict_from_logits(evaluate(self.graph, x))

    def predict_from_logits(self, logits: Tensor) -> Tensor:
        return self._decided(logits, 0.0)

    def predict_from_outputs(self, outputs: Tensor) -> Tensor:
        """The decision that the whole model's outputs stand for."""
        return self._decided(outputs.double(), self.rule.threshold or 0.0)

    def keeps(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For each sample, whether the logits stand for its label."""
        return same(self.predict_from_logits(logits), labels)

    def keeps_at_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return same(self.predict_from_outputs(outputs), labels)

    def may_predict(self, logits: Tensor, decisions: Tensor) -> Tensor:
        """For each sample, whether another machine could take that decision where this one has the logits."""
        margins, logits = self.margins(decisions), logits[..., None]
        return (margins @ logits + TIE * margins.abs() @ logits.abs()).amin((1, 2)) >= 0

    def _decided(self, scores: Tensor, threshold: float) -> Tensor:
        if self.rule.threshold is None:
            return scores.argmax(1)
        above = (scores > threshold).long()
        return above if self.rule.task == Task.MULTILABEL else above[:, 0]

    def margins(self, labels: Tensor) -> Tensor:
        """Rows a, as (batch, margin_count, outputs): the label holds where every a·logits is positive."""
        if self.rule.threshold is not None:
            return (2.0 * labels - 1).double().view(len(labels), -1).diag_embed()
        rows = labels.new_zeros(len(labels), self.margin_count, self.graph.output.size, dtype=torch.float64)
        rivals = self.rivals(labels)[..., None]
        return rows.scatter_(2, labels[:, None, None].expand_as(rivals), 1).scatter_(2, rivals, -1)

    def least_margins(self, labels: Tensor) -> Tensor:
        """What each of the `margins` must exceed, as (batch, margin_count)."""
        return labels.new_full((len(labels), self.margin_count), self.least_margin, dtype=torch.float64)

    def rivals(self, labels: Tensor) -> Tensor:
        """The other classes, in the order of `margins`."""
        others = torch.arange(self.margin_count, device=labels.device)
        return others + (others >= labels[:, None])


@dataclass(frozen=True, eq=False)
class Regressor(Classifier):
    """A label is the float64 outputs at a sample. It holds while each output is within `tolerance` of it.

    `graph` is the whole model. No one `least_margin` serves all samples (lemma `tolerance`).
    """

    tolerance: float

    @property
    def margin_count(self) -> int:
        """Each output may fall too far, or rise too far."""
        return 2 * self.graph.output.size

    def can_give(self, decision: Decision) -> bool:
        return _is_row(decision, self.graph.output.size, float)

    def predict_from_logits(self, logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise InputError("the model's output at a sample is not finite; check the inputs' units")
        return logits

    def keeps(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits - labels).abs() <= self.tolerance).all(1)

    def keeps_at_outputs(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.keeps(outputs, labels)

    def may_predict(self, logits: Tensor, decisions: Tensor) -> Tensor:
        return ((logits - decisions).abs() <= self._doubt(decisions) / 2).all(1)

    def margins(self, labels: Tensor) -> Tensor:
        identity = torch.eye(self.graph.output.size, dtype=torch.float64, device=labels.device)
        return torch.cat([identity, -identity]).repeat(len(labels), 1, 1)

    def least_margins(self, labels: Tensor) -> Tensor:
        return up(torch.cat([labels, -labels], 1) - down(self.tolerance - self._doubt(labels)).repeat(1, 2))

    def _doubt(self, labels: Tensor) -> Tensor:
        return OF_TOLERANCE * self.tolerance + OF_OUTPUT * labels.abs()


def _is_row(decision: Decision, size: int, kind: type) -> TypeGuard[list[Any]]:
    return isinstance(decision, list) and len(decision) == size and all(isinstance(n, kind) for n in decision)


def same(first: Tensor, second: Tensor) -> Tensor:
    """For each sample, whether two decisions agree."""
    return first == second if first.ndim == 1 else (first == second).all(1)


def last_computed(graph: Graph) -> Node[Any]:
    """The output, or the node that it only reshapes."""
    last = graph.output
    while isinstance(last.op, Reshape):
        last = graph.nodes[last.inputs[0]]
    return last


def is_sigmoid(node: Node[Any]) -> bool:
    return isinstance(node.op, Activation) and node.op.kind == "sigmoid"


def keeps_order(node: Node[Any]) -> bool:
    """Whether it is one softmax over all of its entries. A mask would undo their order."""
    return isinstance(node.op, Softmax) and node.op.keep is None and node.shape[node.op.axis] == node.size


def _require_fit(rule: DecisionRule, outputs: int) -> None:
    if outputs > MOST_CLASSES:
        raise InputError(f"the model has {outputs:,} outputs, past the limit of {MOST_CLASSES:,} classes")
    if rule.task == Task.REGRESSION or rule.tolerance is not None:
        if rule.task != Task.REGRESSION or rule.tolerance is None or rule.threshold is not None:
            raise InputError("--task regression and --tolerance go together, and take no --threshold")
    elif (rule.threshold is None) != (rule.task == Task.CLASSIFY and outputs > 1):
        raise InputError(
            "a single output, or several labels, need --threshold"
            if rule.threshold is None
            else f"the model has {outputs} outputs; add --task multilabel to hold each against --threshold, "
            "or drop --threshold to take the largest"
        )


def _lowered(graph: Graph, level: float) -> Graph:
    """The graph less a constant. The execution error of that step covers a runtime's rounding of it."""
    if level == 0:
        return graph
    last = graph.output
    one = torch.ones((1,) * len(last.shape), dtype=torch.float64, device=graph.device)
    op = Affine(center=level * one, scale=one, divisor=one, shift=0 * one)
    node = Node(last.index + 1, "threshold", op, (last.index,), (last.shape,), last.shape)
    return replace(graph, nodes=(*graph.nodes, node))
