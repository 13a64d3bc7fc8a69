"""What a run finds for one chunk of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.radii.classifier import same
from certgsvd.search.radii.proofs import RadiusProof


@dataclass(frozen=True, eq=False)
class Findings:
    """For each of some samples, on the CPU. Where no attack succeeded, its radius is infinite."""

    label: Tensor
    predicted: Tensor
    radius: Tensor
    attack_radius: Tensor
    counterexamples: Tensor
    proofs: Sequence[Sequence[RadiusProof]]

    @property
    def correct(self) -> Tensor:
        """For each sample, whether the model gives it its label."""
        return same(self.label, self.predicted)

    @property
    def method(self) -> list[str]:
        """For each sample, the route that proved its closest rival class."""
        return [own[0].route if own else "none" for own in self.proofs]

    @staticmethod
    def joined(parts: Sequence["Findings"]) -> "Findings":
        tensors = {
            name: torch.cat([vars(part)[name] for part in parts])
            for name in vars(parts[0])
            if name != "proofs"
        }
        return Findings(**tensors, proofs=[own for part in parts for own in part.proofs])
