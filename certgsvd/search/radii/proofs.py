"""One sample's proofs, and their packing into the batches that the core checks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from certgsvd.core.certificate.schema import ProofBatch
from certgsvd.core.radii.routes import Proofs


@dataclass(frozen=True, eq=False)
class RadiusProof:
    """One row of `Proofs`: a route, the ball that it is run on, and its decisions."""

    route: str
    radius: float
    decisions: Mapping[str, Tensor] = field(default_factory=dict)
    lookback: int | None = None


def rows_of(
    route: str, radii: Tensor, decisions: Mapping[str, Tensor], lookback: int | None
) -> list[RadiusProof]:
    return [
        RadiusProof(route, radius, {key: value[row] for key, value in decisions.items()}, lookback)
        for row, radius in enumerate(radii.tolist())
    ]


def batched(by_sample: Sequence[Sequence[RadiusProof]]) -> list[Proofs]:
    """Proofs of one form share a batch. Marks are left out where none is set."""
    forms: dict[str, list[tuple[int, RadiusProof]]] = defaultdict(list)
    for sample, own in enumerate(by_sample):
        for proof in own:
            kept = {
                key: value
                for key, value in sorted(proof.decisions.items())
                if key != "refined" or value.any()
            }
            form = (
                proof.route,
                proof.lookback,
                [(key, value.shape, value.dtype) for key, value in kept.items()],
            )
            forms[repr(form)].append((sample, replace(proof, decisions=kept)))
    batches = []
    for _, rows in sorted(forms.items()):
        samples, proofs = zip(*sorted(rows, key=lambda row: (row[0], row[1].radius)), strict=True)
        decisions = {
            key: torch.stack([proof.decisions[key] for proof in proofs]) for key in proofs[0].decisions
        }
        radii = torch.tensor([proof.radius for proof in proofs], dtype=torch.float64, device="cpu")
        batches.append(
            Proofs(proofs[0].route, torch.tensor(samples, device="cpu"), radii, decisions, proofs[0].lookback)
        )
    return batches


def by_sample(batches: Iterable[Proofs], samples: int) -> list[list[RadiusProof]]:
    found: list[list[RadiusProof]] = [[] for _ in range(samples)]
    for batch in batches:
        rows = rows_of(batch.route, batch.radii, batch.decisions, batch.lookback)
        for sample, proof in zip(batch.samples.tolist(), rows, strict=True):
            found[sample].append(proof)
    return found


def as_stored(batches: Sequence[Proofs]) -> tuple[list[ProofBatch], dict[str, Tensor]]:
    """The records and the tensors of a certificate."""
    records = [ProofBatch.model_validate({"route": b.route, "lookback": b.lookback}) for b in batches]
    return records, {
        f"proofs/{number}/{key}": value
        for number, batch in enumerate(batches)
        for key, value in {"sample": batch.samples, "radius": batch.radii, **batch.decisions}.items()
    }
