"""The best radius so far for each sample and rival, and the proofs behind them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from certgsvd.core.graph.evaluate import evaluate
from certgsvd.core.radii.constants import margin_constants
from certgsvd.core.radii.query import Query
from certgsvd.core.radii.routes import FORM
from certgsvd.search.radii.bisection import LARGEST_RADIUS
from certgsvd.search.radii.proofs import RadiusProof

# A claim leaves this share of each margin unused, so that it verifies on other machines too.
RESERVE = 1e-7


class BestRadii:
    """For samples x (B, *shape). `table` (B, rivals) has the radii, and `room` what each margin can lose
    before it falls to its `least`.
    """

    def __init__(self, query: Query, x: Tensor, labels: Tensor, logits: Tensor | None = None) -> None:
        self.query, self.x, self.specs = query, x, query.classifier.margins(labels)
        logits = evaluate(query.graph, x) if logits is None else logits
        self.least = query.least_margins(labels)
        self.room = (self.specs @ logits[..., None])[..., 0] - self.least
        self.table = torch.zeros_like(self.room)
        # The radii without the form's. The searches that fit a sample do better from these.
        self.without_form = torch.zeros_like(self.room)
        # What the global constants would prove, rounding aside.
        self.by_constants = torch.zeros_like(self.room)
        if query.constants is not None:
            self.by_constants = (
                (self.room / margin_constants(query, labels)).nan_to_num(0).clamp(0, LARGEST_RADIUS)
            )
        self._found: list[list[tuple[RadiusProof, Tensor]]] = [[] for _ in x]

    @property
    def radii(self) -> Tensor:
        return self.table.amin(1)

    def loss(self, samples: Tensor, radii: Tensor, margins: Tensor) -> Tensor:
        """The largest share that the bounds give up of a margin that is not proved at that radius yet."""
        return torch.where(self.table[samples] < radii[:, None], self._shares(samples, margins), 0).amax(1)

    def record_margins(self, samples: Tensor, proofs: Sequence[RadiusProof], margins: Tensor) -> Tensor:
        """Note the proofs' lower bounds on the margins, and return their `loss`."""
        radii = margins.new_tensor([proof.radius for proof in proofs])
        loss = self.loss(samples, radii, margins)
        holds = (self._shares(samples, margins) < 1) & (margins > self.least[samples])
        self.record_exactly(samples, proofs, torch.where(holds, radii[:, None], 0))
        return loss

    def record_radii(self, samples: Tensor, proofs: Sequence[RadiusProof], radii: Tensor) -> None:
        """Note that each proof gives a row of `radii` for its sample."""
        self.record_exactly(samples, proofs, radii * (1 - 10 * RESERVE))

    def _shares(self, samples: Tensor, margins: Tensor) -> Tensor:
        return 1 + RESERVE - (margins - self.least[samples]) / self.room[samples]

    def record_exactly(self, samples: Tensor, proofs: Sequence[RadiusProof], radii: Tensor) -> None:
        """As `record_radii`, for proofs that have a reserve of their own."""
        if proofs and proofs[0].route != FORM:
            self.without_form.scatter_reduce_(0, samples[:, None].expand_as(radii), radii, "amax")
        improves = (radii > self.table[samples]).any(1).tolist()
        self.table.scatter_reduce_(0, samples[:, None].expand_as(radii), radii, "amax")
        for sample, proof, row, better in zip(samples.tolist(), proofs, radii.cpu(), improves, strict=True):
            if better:
                self._found[sample].append((proof, row))

    def route(self, sample: int) -> str | None:
        """That of the sample's closest rival."""
        return next((proof.route for proof in self.evidence(sample)), None)

    def evidence(self, sample: int) -> list[RadiusProof]:
        """Few proofs that give the sample's radius, starting with the one for its closest rival."""
        if not self._found[sample]:
            return []
        proofs, rows = zip(*self._found[sample], strict=True)
        best = torch.stack(rows).amax(0)
        covers, chosen = torch.stack(rows) >= best.min(), []
        missing = torch.full_like(best, float(best.min()) > 0, dtype=torch.bool)
        while missing.any():
            closest = torch.where(missing, best, torch.inf).argmin()
            choice = int(((covers & missing).sum(1) * covers[:, closest]).argmax())
            chosen.append(proofs[choice])
            missing &= ~covers[choice]
        return chosen
