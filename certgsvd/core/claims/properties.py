"""A property says that no clause holds in its box. Trees prove that, and one input refutes it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import DecisionRule, PropertyClaim, RefutationClaim
from certgsvd.core.claims.trees import require_proved, stored_trees
from certgsvd.core.crown.region import Region
from certgsvd.core.errors import require
from certgsvd.core.graph.graph import Graph
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic, Progress
from certgsvd.core.radii.classifier import MOST_CLASSES, Classifier, keeps_order, last_computed
from certgsvd.core.trees.obligations import Clauses, Obligation

STATEMENT = (
    "boxes/low",
    "boxes/high",
    "clauses/regions",
    "clauses/outputs",
    "clauses/limits",
    "clauses/inputs",
)
# A row that misses its limit by less than this, relatively, may meet it on another machine.
TIE = 1e-9


@dataclass(frozen=True, eq=False)
class Statement:
    """The boxes from `low` to `high`, (K, *input shape), and the clauses about them, all on the CPU."""

    low: Tensor
    high: Tensor
    clauses: Clauses

    @staticmethod
    def stored(certificate: Certificate, claim: PropertyClaim | RefutationClaim) -> "Statement":
        subject, tensors, rows = certificate.document.model, certificate.tensors, (claim.clauses, claim.rows)
        require(not certificate.domain.is_bounded, "it has a domain beside its boxes")
        low, high = (certificate.tensor(key, claim.boxes, *subject.input_shape) for key in STATEMENT[:2])
        require((low <= high).all(), "one of its boxes is empty")
        regions = tensors.get("clauses/regions", torch.empty(0))
        fits = regions.dtype == torch.int64 and regions.shape == rows[:1]
        require(
            fits and ((regions >= 0) & (regions < claim.boxes)).all(), "its clauses name no boxes of its own"
        )
        clauses = Clauses(
            regions,
            certificate.tensor("clauses/outputs", *rows, subject.outputs),
            certificate.tensor("clauses/limits", *rows),
            certificate.tensor("clauses/inputs", *rows, low[0].numel())
            if "clauses/inputs" in tensors
            else None,
        )
        return Statement(low, high, clauses)

    @property
    def tensors(self) -> dict[str, Tensor]:
        clauses = self.clauses
        parts = self.low, self.high, clauses.regions, clauses.outputs, clauses.limits, clauses.inputs
        return {key: part for key, part in zip(STATEMENT, parts, strict=True) if part is not None}

    def obligation(self, graph: Graph, arithmetic: Arithmetic, on_logits: bool = False) -> Obligation:
        """What proves the property. `on_logits` leaves out the last softmax (lemma `property-logits`)."""
        region = Region.of_boxes(self.low.to(graph.device), self.high.to(graph.device))
        whole = Obligation(graph, region, arithmetic, self.clauses.to(graph.device))
        if not on_logits:
            return whole
        require(self.keeps_classes(graph), "its clauses cannot be put in terms of logits")
        logits = Classifier.of(graph, DecisionRule(task="classify", threshold=None), arithmetic)
        limits = whole.clauses.limits + logits.least_margin
        clauses = replace(whole.clauses, outputs=whole.clauses.outputs.sign(), limits=limits)
        return replace(whole, graph=logits.graph, clauses=clauses)

    def keeps_classes(self, graph: Graph) -> bool:
        """Whether the graph ends in a softmax, and the clauses say that in each box one output is largest.

        Each must be y[label] ≤ y[rival], with every rival there: two small probabilities may both round to 0.
        """
        clauses, size = self.clauses, graph.output.size
        if not (keeps_order(last_computed(graph)) and 1 < size <= MOST_CLASSES):
            return False
        if clauses.inputs is not None or clauses.limits.shape[1] != 1 or clauses.limits.any():
            return False
        rows = clauses.outputs[:, 0]
        (top, label), (bottom, rival) = rows.max(1), rows.min(1)
        if not ((top == -bottom) & (rows.count_nonzero(1) == 2)).all():
            return False
        pairs = torch.stack([clauses.regions, label, rival], 1).unique(dim=0)
        return bool((pairs[:, :2].unique(dim=0, return_counts=True)[1] == size - 1).all())

    def within_boxes(self, points: Tensor, clauses: Tensor) -> Tensor:
        """The nearest point to each of `points` (B, *shape) in the box of its clause, of `clauses` (B,)."""
        boxes = self.clauses.regions[clauses]
        return points.clamp(self.low[boxes], self.high[boxes])

    def meets(self, x: Tensor, y: Tensor, clauses: Tensor) -> Tensor:
        """Whether each input and its output meet the rows of their clause, up to `TIE`."""
        own = self.clauses[clauses]
        terms = own.outputs * y[:, None]
        if own.inputs is not None:
            terms = torch.cat([terms, own.inputs * x.reshape(len(x), 1, -1)], 2)
        size = terms.abs().sum(2)
        return ((terms.sum(2) <= own.limits + TIE * size) & size.isfinite()).all(1)


def check_property(
    certificate: Certificate, claim: PropertyClaim, network: Network, graph: Graph, progress: Progress
) -> None:
    obligation = Statement.stored(certificate, claim).obligation(
        graph, Arithmetic(claim.arithmetic), claim.on_logits
    )
    require_proved(obligation, stored_trees(certificate), progress)


def check_refutation(
    certificate: Certificate, claim: RefutationClaim, network: Network, graph: Graph, progress: Progress
) -> Tensor:
    """The output at the counterexample, which is the rounding of a point of its clause's box."""
    statement = Statement.stored(certificate, claim)
    require(claim.clause < claim.clauses, "it names a clause that is not there")
    x, clause = certificate.tensor("counterexample", *network.input_shape)[None], torch.tensor([claim.clause])
    inside = statement.within_boxes(x, clause)
    roundings = [inside.to(dtype).double() == x for dtype in {torch.float64, torch.float32, *network.dtypes}]
    require(torch.stack(roundings).any(0).all(), "its counterexample lies outside its box")
    y = (network.original(x) if claim.executed else network(inside)).to(x)
    require(statement.meets(x, y, clause).all(), "its counterexample does not violate the property")
    return y[0]
