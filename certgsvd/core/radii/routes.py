"""Proved robustness radii.

A decision holds where each of its margins, one for each rival, is positive (see `classifier`). A route is a
way to prove that for one sample on one ball. It gives a radius for each rival apart, so a sample's radius is
the least, over the rivals, of the best that any of its proofs gives.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from certgsvd.core.certificate.file import group
from certgsvd.core.certificate.schema import ProofBatch
from certgsvd.core.crown import refinement
from certgsvd.core.crown.batching import in_chunks
from certgsvd.core.crown.propagation import margin_bounds
from certgsvd.core.errors import ProofFailure
from certgsvd.core.radii.anchored import Anchored
from certgsvd.core.radii.constants import constant_radii
from certgsvd.core.radii.form import form_radii
from certgsvd.core.radii.query import Query
from certgsvd.core.trees.check import check_tree
from certgsvd.core.trees.obligations import Clauses, Obligation

CONSTANTS, CROWN, OPTIMISED, ANCHORED = "lipschitz", "crown", "crown-optimized", "anchored-ellipsoid"
FORM, SPLITTING = "quadratic-form", "branch-and-bound"


@dataclass(frozen=True, eq=False)
class Proofs:
    """n untrusted proofs by one route. Row i is about the sample `samples[i]` on the ball of `radii[i]`.

    Each tensor of `decisions` has one row for each proof. `refined` has the marks of `crown.refinement`.
    """

    route: str
    samples: Tensor
    radii: Tensor
    decisions: Mapping[str, Tensor] = field(default_factory=dict)
    lookback: int | None = None

    def __post_init__(self) -> None:
        rows = self.samples.shape
        formed = len(rows) == 1 and self.samples.dtype == torch.int64 and self.radii.dtype == torch.float64
        if (
            not formed
            or self.radii.shape != rows
            or any(t.shape[:1] != rows for t in self.decisions.values())
        ):
            raise ProofFailure("a batch of proofs does not have one row for each")

    def __getitem__(self, rows: Tensor | slice) -> "Proofs":
        decisions = {key: value[rows] for key, value in self.decisions.items()}
        return replace(self, samples=self.samples[rows], radii=self.radii[rows], decisions=decisions)

    def refiner(self, query: Query) -> refinement.Refiner:
        return refinement.stored(query.graph, self.decisions.get("refined"), len(self.samples), self.lookback)


def stored_batches(
    records: Iterable[ProofBatch], tensors: Mapping[str, Tensor], samples: int
) -> list[Proofs]:
    """From the records and the tensors of a certificate with that many samples."""
    batches = []
    for number, record in enumerate(records):
        own = group(tensors, f"proofs/{number}/")
        if not {"sample", "radius"} <= own.keys():
            raise ProofFailure("a batch of proofs names no samples or no radii")
        batches.append(Proofs(record.route, own.pop("sample"), own.pop("radius"), own, record.lookback))
        if not ((batches[-1].samples >= 0) & (batches[-1].samples < samples)).all():
            raise ProofFailure("a proof is about a sample that is not there")
    return batches


@dataclass(frozen=True)
class Route:
    """`check(query, x, labels, proofs)` gives radii (n, rivals) by that lemma, from such decisions."""

    lemma: str
    check: Callable[[Query, Tensor, Tensor, Proofs], Tensor]
    decisions: tuple[str, ...] = ()


def _by_constants(query: Query, x: Tensor, labels: Tensor, proofs: Proofs) -> Tensor:
    if query.constants is None:
        raise ProofFailure("the model has no global Lipschitz bound")
    region, by_norms = query.region(x, proofs.radii.to(x)), "norms" in proofs.decisions

    def radii(part: slice, entries: int) -> Tensor:
        return constant_radii(query, region[part], labels[part], by_norms)

    return torch.cat(in_chunks(query.graph, len(x), radii))


def _by_form(query: Query, x: Tensor, labels: Tensor, proofs: Proofs) -> Tensor:
    if query.constants is None or query.norm != 2:
        raise ProofFailure("the quadratic form proves L2 radii only, of a model with a global bound")
    rivals, region = proofs.decisions.get("rival"), query.region(x, proofs.radii.to(x))
    count = query.classifier.margin_count
    if rivals is None or rivals.dtype != torch.int64 or rivals.ndim != 1:
        raise ProofFailure("a proof by the quadratic form names no rival")
    if not ((rivals >= 0) & (rivals < count)).all():
        raise ProofFailure("a proof is about a rival that is not there")
    rivals = rivals.to(x.device)
    chosen = torch.arange(len(x), device=x.device), rivals
    specs, least = query.classifier.margins(labels)[chosen], query.least_margins(labels)[chosen]

    def radii(part: slice, entries: int) -> Tensor:
        return form_radii(query, region[part], specs[part], least[part], proofs[part].decisions)

    found = torch.cat(in_chunks(query.graph, len(x), radii))
    return x.new_zeros(len(x), count).scatter(1, rivals[:, None], found[:, None])


def _by_crown(query: Query, x: Tensor, labels: Tensor, proofs: Proofs) -> Tensor:
    radii, specs = proofs.radii.to(x), query.classifier.margins(labels)
    problem = query.problem(x, radii, with_balls=proofs.route == OPTIMISED)
    margins = margin_bounds(problem, specs, proofs.refiner(query), group(proofs.decisions, "slopes/"))
    return torch.where(margins > query.least_margins(labels), radii[:, None], 0)


def _by_ellipsoid(query: Query, x: Tensor, labels: Tensor, proofs: Proofs) -> Tensor:
    def radii(row: int) -> Tensor:
        own = proofs[row : row + 1]
        stored, share = group(own.decisions, "multipliers/"), own.decisions.get("least_share")
        if share is None or share.ndim != 1:
            raise ProofFailure("an anchored ellipsoid lacks its least radius")
        anchored = Anchored(query, x[row], float(own.radii), own.refiner(query), float(share))
        specs, least = (
            query.classifier.margins(labels[row, None])[0],
            query.least_margins(labels[row, None])[0],
        )
        return anchored.radii(
            specs, least, lambda sector: [stored[sector.key][0]] if sector.key in stored else []
        )

    return torch.stack([radii(row) for row in range(len(x))])


def obligation_of(query: Query, x: Tensor, labels: Tensor, radius: float) -> Obligation:
    """For one sample x (1, *shape), a clause for each rival: that its margin is lost on the ball."""
    margins, least = query.classifier.margins(labels)[0], query.least_margins(labels)[0]
    clauses = Clauses(torch.zeros_like(least, dtype=torch.int64), margins[:, None], least[:, None])
    return Obligation(query.graph, query.region(x, x.new_full((1,), radius)), query.arithmetic, clauses)


def _by_tree(query: Query, x: Tensor, labels: Tensor, proofs: Proofs) -> Tensor:
    radii = x.new_zeros(len(x), query.classifier.margin_count)
    for row, radius in enumerate(proofs.radii.tolist()):
        tree = {key: value[row] for key, value in group(proofs.decisions, "tree/").items()}
        radii[row, check_tree(obligation_of(query, x[row, None], labels[row, None], radius), tree)] = radius
    return radii


ROUTES: dict[str, Route] = {
    CONSTANTS: Route("constant-radius", _by_constants, ("norms",)),
    FORM: Route("form-radius", _by_form, ("rival", "scale", "slopes/", "shares/", "coefficients/")),
    CROWN: Route("crown-radius", _by_crown, ("refined", "slopes/")),
    OPTIMISED: Route("crown-radius", _by_crown, ("refined", "slopes/")),
    ANCHORED: Route("anchored-radius", _by_ellipsoid, ("refined", "least_share", "multipliers/")),
    SPLITTING: Route("proof-tree", _by_tree, ("tree/",)),
}


@torch.no_grad()
def proved_radii(
    query: Query, x: Tensor, labels: Tensor, batches: Iterable[Proofs], first: int = 0
) -> Tensor:
    """The radius (B,) that the proofs give each sample of x (B, *shape). Those are numbered from `first`."""
    best = x.new_zeros(len(x), query.classifier.margin_count)
    for proofs in batches:
        route = ROUTES[proofs.route]
        # A later release may store decisions that narrow a proof's ball, which this one must not pass over.
        if unknown := [
            key for key in proofs.decisions if "".join(key.partition("/")[:2]) not in route.decisions
        ]:
            raise ProofFailure(f"the route '{proofs.route}' takes no '{unknown[0]}' in this release")
        inside = (proofs.samples >= first) & (proofs.samples < first + len(x))
        for rows in inside.nonzero()[:, 0].split(query.chunk_size) if inside.any() else ():
            samples = proofs.samples[rows].to(x.device) - first
            radii = route.check(query, x[samples], labels[samples], proofs[rows])
            best.scatter_reduce_(0, samples[:, None].expand_as(radii), radii, "amax")
    return best.amin(1)
