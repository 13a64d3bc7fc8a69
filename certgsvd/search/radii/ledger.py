"""The best radius so far for each sample and rival class, and the probe that proves it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from certgsvd.core.radii.routes import Probe


class Ledger:
    def __init__(self, x: Tensor, rivals: int) -> None:
        self.table = x.new_zeros(len(x), rivals)
        self._found: list[list[tuple[Probe, Tensor]]] = [[] for _ in x]

    @property
    def radii(self) -> Tensor:
        return self.table.amin(1)

    def record(self, samples: Tensor, probes: Sequence[Probe], radii: Tensor) -> None:
        """Note that each probe proves a row of `radii` for its sample."""
        improves = (radii > self.table[samples]).any(1).tolist()
        self.table[samples] = self.table[samples].maximum(radii)
        for sample, probe, row, better in zip(samples.tolist(), probes, radii.cpu(), improves, strict=True):
            if better:
                self._found[sample].append((probe, row))

    def evidence(self, sample: int) -> list[Probe]:
        """Few probes that prove the sample's radius, starting with the one for its closest rival."""
        if not self._found[sample]:
            return []
        probes, rows = zip(*self._found[sample], strict=True)
        best = torch.stack(rows).amax(0)
        covers, chosen = torch.stack(rows) >= best.min(), []
        missing = torch.full_like(best, float(best.min()) > 0, dtype=torch.bool)
        while missing.any():
            closest = torch.where(missing, best, torch.inf).argmin()
            choice = int(((covers & missing).sum(1) * covers[:, closest]).argmax())
            chosen.append(probes[choice])
            missing &= ~covers[choice]
        return chosen
