"""What `certgsvd.prove` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from certgsvd.analyses.prove.replay import Violation
from certgsvd.calls import public
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import PropertyClaim, RefutationClaim
from certgsvd.core.claims.properties import Statement
from certgsvd.core.claims.trees import tree_tensors
from certgsvd.core.errors import InputError
from certgsvd.core.graph.domain import EVERYWHERE
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic
from certgsvd.core.trees.check import Tree, leaf_count
from certgsvd.display import Displayed
from certgsvd.files import write_arrays
from certgsvd.frontends.properties import Property
from certgsvd.storage.certificates import Certifiable
from certgsvd.storage.contents import new_certificate


@dataclass(frozen=True, eq=False, repr=False)
class Answer(Displayed, Certifiable):
    """Whether the property `claim` holds, for the real-valued function and for execution in `arithmetic`.

    `share` is how much of the search's tree is proved, from 0 to 1. If the verdict is unknown, `reason` says
    why, and `remedies` what would help.
    """

    network: Network
    claim: Property
    arithmetic: Arithmetic
    verdict: Literal["proved", "refuted", "unknown"]
    share: float
    trees: Sequence[Tree]
    on_logits: bool
    violation: Violation | None
    timed_out: bool = False
    reason: str = ""
    remedies: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        """So that `assert prove(...)` passes only for a proof."""
        return self.verdict == "proved"

    @property
    def counterexample(self) -> Tensor | None:
        """An input that violates the property, in float64 and the model's input shape."""
        return self.violation.x if self.violation else None

    @property
    def output(self) -> Tensor | None:
        """The original model's output at the counterexample, flat."""
        return self.violation.y if self.violation else None

    @property
    def leaves(self) -> int:
        """Of the finished proof trees."""
        return sum(map(leaf_count, self.trees))

    @public
    def save_counterexample(self, path: str | Path) -> None:
        """Write an .npz with the counterexample `x` and its `output`, each as a batch of one."""
        if self.violation is None:
            raise InputError(f"the verdict is {self.verdict}, so there is no counterexample")
        write_arrays(path, x=self.violation.x[None].numpy(), output=self.violation.y[None].numpy())

    def certificate(self) -> Certificate:
        """Of the proof, or of the counterexample."""
        if self.verdict == "unknown":
            raise InputError("the property is neither proved nor refuted, so there is no certificate")
        stated, (clauses, rows) = self.claim, self.claim.clauses.limits.shape
        name = stated.name.encode(errors="replace").decode()
        about: dict[str, Any] = {"name": name, "boxes": len(stated.low), "clauses": clauses, "rows": rows}
        tensors = Statement(stated.low, stated.high, stated.clauses).tensors
        claim: PropertyClaim | RefutationClaim
        if self.violation:
            claim = RefutationClaim(**about, clause=self.violation.clause, executed=self.violation.executed)
            tensors["counterexample"] = self.violation.x
        else:
            claim = PropertyClaim(**about, arithmetic=self.arithmetic.value, on_logits=self.on_logits)
            tensors |= tree_tensors(self.trees)
        return new_certificate(self.network, EVERYWHERE, claim, tensors, notes=self.notes)
