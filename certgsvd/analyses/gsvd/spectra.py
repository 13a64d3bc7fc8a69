"""The anchored spectrum against the ball's radius, from the Jacobian's singular values to the global ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certgsvd.analyses.gsvd.analysis import anchored_gsvd, gsvd
from certgsvd.analyses.gsvd.result import GSVD, AnchoredGSVD, CertifiedGSVD
from certgsvd.calls import public
from certgsvd.core.errors import InputError, UnsupportedModel
from certgsvd.core.graph.domain import as_batch, as_numbers
from certgsvd.core.jacobians.check import free_positions
from certgsvd.core.options import Progress, silent
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.core.rigor.rounding import up
from certgsvd.display import Displayed
from certgsvd.domains import anchor_in
from certgsvd.frontends.arguments import Inputs, Model, as_domain, as_network
from certgsvd.frontends.data.streams import stacked
from certgsvd.options import DEFAULT_RADII, DEFAULT_SLACK, Effort, Objective, checked_number
from certgsvd.search.witness.derivatives import jacobians


@dataclass(frozen=True, eq=False, repr=False)
class Spectra(Displayed):
    """What `certgsvd.spectra` returns: `gsvds[a][r]` is the anchored GSVD of anchor a at the r-th radius.

    `jacobian` (anchors, p) has the singular values of the Jacobian at each anchor, computed and not proved.
    `whole` is the GSVD over all pairs of the domain, or None with the reason in `notes`.
    """

    radii: Tensor
    gsvds: Sequence[Sequence[AnchoredGSVD]]
    jacobian: Tensor
    whole: GSVD | None
    notes: tuple[str, ...]

    @property
    def slopes(self) -> Tensor:
        """σ·√(1 − slack), rounded up, as (anchors, radii, p): the proved slopes from each anchor."""
        return torch.stack([torch.stack(list(map(proved_slopes, own))) for own in self.gsvds])

    @property
    def sigma_witness(self) -> Tensor:
        """The slopes that were seen, as (anchors, radii, p)."""
        return torch.stack([torch.stack([svd.sigma_witness for svd in own]) for own in self.gsvds])


def proved_slopes(svd: CertifiedGSVD) -> Tensor:
    return slopes_of(svd.sigma, svd.slack)


def slopes_of(sigma: Tensor, slack: float) -> Tensor:
    """σ·√(1 − slack), rounded up: the proved slope along each column of U, to compare with its witness."""
    return up(sigma * math.nextafter(math.sqrt(math.nextafter(1 - slack, 1)), math.inf))


@public
@standard_settings()
def spectra(
    network: Model,
    anchors: Any,
    radii: Sequence[float] = DEFAULT_RADII,
    *,
    slack: float = DEFAULT_SLACK,
    objective: str = Objective.VOLUME,
    witnesses: bool = True,
    domain: Inputs = None,
    example: Tensor | None = None,
    effort: str = Effort.BALANCED,
    device: str = "auto",
    seed: int = 0,
    progress: Progress = silent,
) -> Spectra:
    """An anchored GSVD for each of the `anchors` (count, *shape) and each of the L2 `radii`, in rising order.

    `domain` is a box that every ball is cut to. The other options are those of `anchored_gsvd`.
    """
    domain, anchors = as_domain(domain), as_numbers(stacked(anchors)[0], "the anchors")
    network = as_network(network, example, tuple(anchors.shape[1:]))
    shape, radii = network.input_shape, sorted({checked_number(radius, "each radius") for radius in radii})
    anchors, fitted = as_batch(anchors, shape, "the anchors").detach().cpu(), domain.fitted(shape)
    if not len(anchors) or not radii or not radii[0]:
        raise InputError("give at least one anchor and one radius, and only radii above 0")
    if domain.within is not None:
        raise InputError("each anchor gets balls of its own, so the domain can only be a box")
    for anchor in anchors:
        anchor_in(fitted, anchor, shape)
    options: dict[str, Any] = {
        "slack": slack,
        "objective": objective,
        "witnesses": witnesses,
        "domain": domain,
    }
    options |= {"effort": effort, "device": device, "seed": seed}
    gsvds: list[list[AnchoredGSVD]] = [[] for _ in anchors]
    for number, anchor in enumerate(anchors):
        for place, radius in enumerate(radii):
            progress("Decomposing near the anchors", (number + place / len(radii)) / len(anchors))
            gsvds[number].append(anchored_gsvd(network, anchor, radius, **options))
    notes = [note for own in gsvds for svd in own for note in svd.notes]
    try:
        whole = gsvd(network, **options, progress=progress)
        notes += whole.notes
    except (InputError, UnsupportedModel) as error:
        whole, notes = None, [*notes, f"There is no GSVD of the whole domain: {error}."]
    free = free_positions(network.graph, fitted)
    values = torch.cat([torch.linalg.svdvals(jacobians(network.graph, x[None], free)) for x in anchors])
    values = torch.nn.functional.pad(values, (0, network.output_size - values.shape[1]))
    return Spectra(
        torch.tensor(radii, dtype=torch.float64), gsvds, values, whole, tuple(dict.fromkeys(notes))
    )
