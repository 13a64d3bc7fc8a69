"""What a run finds for one chunk of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.radii.classifier import same
from certgsvd.core.radii.routes import Probe


@dataclass(frozen=True, eq=False)
class Findings:
    """For each of some samples, on the CPU. Where no attack succeeded, its radius is infinite."""

    label: Tensor
    predicted: Tensor
    radius: Tensor
    attack_radius: Tensor
    counterexamples: Tensor
    probes: Sequence[Sequence[Probe]]

    @property
    def correct(self) -> Tensor:
        """For each sample, whether the model gives it its label."""
        return same(self.label, self.predicted)

    @staticmethod
    def joined(parts: Sequence["Findings"]) -> "Findings":
        tensors = {
            name: torch.cat([vars(part)[name] for part in parts])
            for name in vars(parts[0])
            if name != "probes"
        }
        return Findings(**tensors, probes=[own for part in parts for own in part.probes])
