"""A GSVD's spectrum with its witnesses, in the words and tables that the terminal and the reports share."""

import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.analyses.gsvd.spectra import slopes_of
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import AnchoredGSVDClaim, GSVDClaim
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.core.verifier import witnesses_of
from certgsvd.domains import in_words
from certgsvd.reporting.advice import Spectrum
from certgsvd.vectors import unit

HEADINGS = ("i", "σ", "Slope at most", "Slope seen", "Mostly output")
SLOPES = "Along column i of U, the slope is at most σᵢ·√(1 − slack), and a witness shows the one seen."
ANCHORED = "It is anchored: σ holds for the pairs (x, x₀) alone, and is no Lipschitz bound."


@dataclass(frozen=True, eq=False)
class SpectrumTable:
    """`seen` has the slopes of the columns that have a witness, and `directions` their unit differences."""

    claim: GSVDClaim | AnchoredGSVDClaim
    where: str
    sigma: Tensor
    outputs: Tensor
    seen: Tensor
    directions: Tensor

    @staticmethod
    def stored(certificate: Certificate) -> "SpectrumTable":
        claim, size = certificate.document.claim, certificate.document.model.outputs
        assert isinstance(claim, GSVDClaim | AnchoredGSVDClaim)
        sigma, outputs = (
            certificate.tensor("sigma", size),
            certificate.tensor("U", size, size).abs().argmax(0),
        )
        seen = directions = torch.zeros(0, dtype=torch.float64)
        if witnesses := witnesses_of(certificate, claim):
            seen, directions = witnesses.slopes, unit(witnesses.pairs[0] - witnesses.pairs[1])
        return SpectrumTable(claim, in_words(certificate.domain), sigma, outputs, seen, directions)

    @property
    def anchored(self) -> bool:
        return isinstance(self.claim, AnchoredGSVDClaim)

    @property
    def title(self) -> str:
        return "Anchored GSVD" if self.anchored else "Generalized SVD"

    @property
    def construction(self) -> str:
        return self.claim.construction if isinstance(self.claim, GSVDClaim) else "ellipsoid"

    @property
    def method(self) -> str:
        return f"{self.construction} construction" + ", volume objective" * (self.claim.objective == "volume")

    @property
    def slopes(self) -> Tensor:
        return slopes_of(self.sigma, self.claim.slack)

    @property
    def gap(self) -> float:
        """The median of the proved slopes over the seen ones: infinite with no witness."""
        ratios = (self.slopes[: len(self.seen)] / self.seen).tolist()
        return statistics.median(ratios) if ratios else math.inf

    @property
    def gap_text(self) -> str:
        return text_up(self.gap, 3) if math.isfinite(self.gap) else "unknown"

    @property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.sigma.tolist(), self.construction, self.claim.objective, self.gap)

    @property
    def rows(self) -> list[tuple[str, ...]]:
        seen = [*map(text_down, self.seen.tolist()), *["none"] * (len(self.sigma) - len(self.seen))]
        columns = zip(self.sigma.tolist(), self.slopes.tolist(), seen, self.outputs.tolist(), strict=True)
        return [
            (str(rank), text_up(value), text_up(slope), shown, str(output))
            for rank, (value, slope, shown, output) in enumerate(columns, 1)
        ]

    def __str__(self) -> str:
        largest = text_up(float(self.sigma[0]))
        said = f"On {self.where}, f(x) = f(x₀) + UΣv(x) with ‖v(x)‖ = ‖x − x₀‖ and σ₁ = {largest}."
        return f"{said} {ANCHORED}" if self.anchored else said
