"""A network read as a classifier: its logits, its decision, and the margins that keep a class."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.errors import InputError
from certgsvd.graph.evaluate import evaluate
from certgsvd.graph.graph import Graph, Node
from certgsvd.graph.ops import Activation, Reshape, Softmax

# Logits this far apart stay in order through a float32 softmax or sigmoid (lemma `decision`).
SQUASHED_MARGIN = 2.0**-10
# One sample's margins are a matrix of about this side.
MOST_CLASSES = 2**13


@dataclass(frozen=True, eq=False)
class Classifier:
    """`graph` ends at the logits. `squashed` says that the model goes on to a softmax or a sigmoid."""

    graph: Graph
    squashed: bool

    @staticmethod
    def of(graph: Graph) -> "Classifier":
        last = graph.output
        if last.size > MOST_CLASSES:
            raise InputError(
                f"the model has {last.size:,} outputs, past the limit of {MOST_CLASSES:,} classes"
            )
        while isinstance(last.op, Reshape):
            last = graph.nodes[last.inputs[0]]
        return Classifier(graph.up_to(last.inputs[0]), True) if _squashes(last) else Classifier(graph, False)

    @property
    def classes(self) -> int:
        return max(self.graph.output.size, 2)

    def predict(self, x: Tensor) -> Tensor:
        """The class of each float64 sample. One logit means class 1 where it is positive."""
        logits = evaluate(self.graph, x)
        return (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)

    def predict_from_outputs(self, outputs: Tensor) -> Tensor:
        """The class that the whole model's outputs stand for."""
        if outputs.shape[1] > 1:
            return outputs.argmax(1)
        return (outputs[:, 0] > (0.5 if self.squashed else 0.0)).long()

    def margins(self, labels: Tensor) -> Tensor:
        """Rows a, as (batch, classes − 1, logits): the label holds where every a·logits is positive."""
        if self.graph.output.size == 1:
            return (2.0 * labels - 1).double().view(-1, 1, 1)
        identity = torch.eye(self.classes, dtype=torch.float64, device=labels.device)
        return identity[labels][:, None] - identity[self.rivals(labels)]

    def rivals(self, labels: Tensor) -> Tensor:
        """The other classes, in the order of `margins`."""
        others = torch.arange(self.classes - 1, device=labels.device)
        return others + (others >= labels[:, None])

    def least_margin(self, float32: bool) -> float:
        """What every margin must exceed."""
        return SQUASHED_MARGIN if float32 and self.squashed else 0.0


def _squashes(node: Node[Any]) -> bool:
    if isinstance(node.op, Softmax):
        # A mask undoes the order of the logits.
        return node.op.keep is None and node.shape[node.op.axis] == node.size > 1
    return isinstance(node.op, Activation) and node.op.kind == "sigmoid" and node.size == 1
