"""A certificate in memory: its document and its tensors. `certgsvd.storage` makes, reads and writes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.certificate.digest import digest
from certgsvd.core.certificate.schema import Document, SampleClaim
from certgsvd.core.errors import InputError, InvalidCertificate
from certgsvd.core.graph.domain import Domain

DOMAIN = ("domain/low", "domain/high", "domain/center", "domain/pinned")


@dataclass(frozen=True, eq=False)
class Certificate:
    """What a file says. Nothing in it is proved until `certgsvd.verify` has passed."""

    document: Document
    tensors: Mapping[str, Tensor]

    def sealed(self, **changes: Any) -> "Certificate":
        """With those fields changed, and a digest of all in it, which shows damage. It is no signature."""
        document = self.document.model_copy(update=changes)
        seal = digest([document.model_dump(exclude={"seal"}, exclude_unset=True), dict(self.tensors)])
        return Certificate(document.model_copy(update={"seal": seal}), self.tensors)

    @property
    def is_intact(self) -> bool:
        return self.sealed().document.seal == self.document.seal

    @property
    def domain(self) -> Domain:
        """Fitted to the model's input."""
        shape = tuple(self.document.model.input_shape)
        low, high, center, pinned = (
            self.tensor(key, *shape) if key in self.tensors else None for key in DOMAIN
        )
        try:
            return Domain(low, high, center, self.document.within, pinned).fitted(shape)
        except InputError as error:
            raise InvalidCertificate(f"its domain is damaged: {error}") from error

    def tensor(self, key: str, *shape: int) -> Tensor:
        """A finite tensor of that shape, in float64."""
        found = self.tensors.get(key)
        if (
            found is None
            or found.dtype not in (torch.float32, torch.float64)
            or found.shape != shape
            or not found.isfinite().all()
        ):
            raise InvalidCertificate(f"its tensor '{key}' is missing or damaged")
        return found.double()

    def counterexamples(self, samples: Sequence[SampleClaim]) -> Tensor:
        """A point for each sample. The file has them all, or only those of the `attacked` samples."""
        shape, stored = self.document.model.input_shape, self.tensors.get("counterexamples")
        if stored is not None and stored.shape[:1] == (len(samples),):
            return self.tensor("counterexamples", len(samples), *shape)
        rows = [row for row, sample in enumerate(samples) if sample.attacked]
        points = self.tensor("samples", len(samples), *shape).clone()
        if rows or stored is not None:
            points[rows] = self.tensor("counterexamples", len(rows), *shape)
        return points

    def group(self, prefix: str) -> dict[str, Tensor]:
        return group(self.tensors, prefix)


def group(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys start with the prefix, by the rest of their keys."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
