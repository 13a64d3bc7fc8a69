"""The checking pass for radii: each route turns a probe into proved radii, one for each rival class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from certgsvd.core.crown.propagation import in_chunks, margin_bounds
from certgsvd.core.ellipsoids.check import MOST_ENTRIES
from certgsvd.core.ellipsoids.relaxation import Section, relax
from certgsvd.core.errors import ProofFailure
from certgsvd.core.radii.anchored import Anchored
from certgsvd.core.radii.constants import constant_radii
from certgsvd.core.radii.setting import REFINEMENT_WORK, Setting

CONSTANTS, CROWN, OPTIMISED, ANCHORED = "lipschitz", "crown", "crown-optimized", "anchored-ellipsoid"


@dataclass(frozen=True, eq=False)
class Probe:
    """One route, tried at one radius around one sample, with its untrusted slopes or multipliers."""

    route: str
    radius: float
    parameters: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    """`check` gives a proved radius for each probe and rival class, by that lemma."""

    lemma: str
    check: Callable[[Setting, Tensor, Tensor, Sequence[Probe]], Tensor]

    def __call__(self, setting: Setting, x: Tensor, labels: Tensor, probes: Sequence[Probe]) -> Tensor:
        return self.check(setting, x, labels, probes)


def crown_margins(
    setting: Setting, x: Tensor, labels: Tensor, radii: Tensor, slopes: Mapping[str, Tensor] | None = None
) -> Tensor:
    """Lower bounds on the margins within the radii."""
    return margin_bounds(
        setting.graph,
        setting.region(x, radii),
        setting.classifier.margins(labels),
        arithmetic=setting.arithmetic,
        slopes=slopes,
        balls=None if slopes is None else setting.balls,
        work=REFINEMENT_WORK,
    )


def _radii(x: Tensor, probes: Sequence[Probe]) -> Tensor:
    return x.new_tensor([probe.radius for probe in probes])


def _by_constants(setting: Setting, x: Tensor, labels: Tensor, probes: Sequence[Probe]) -> Tensor:
    if setting.constants is None:
        raise ProofFailure("the model has no global Lipschitz bound")
    region = setting.region(x, _radii(x, probes))
    return torch.cat(
        in_chunks(setting.graph, len(x), lambda part, _: constant_radii(setting, region[part], labels[part]))
    )


def _by_crown(setting: Setting, x: Tensor, labels: Tensor, probes: Sequence[Probe]) -> Tensor:
    radii, slopes = _radii(x, probes), None
    if probes[0].route == OPTIMISED:
        forms = [
            {key: (value.shape, value.dtype) for key, value in probe.parameters.items()} for probe in probes
        ]
        if any(form != forms[0] for form in forms):
            raise ProofFailure("the samples' slopes differ in form")
        slopes = {key: torch.stack([probe.parameters[key] for probe in probes]) for key in forms[0]}
    return torch.where(
        crown_margins(setting, x, labels, radii, slopes) > setting.least_margin, radii[:, None], 0
    )


def _by_ellipsoid(setting: Setting, x: Tensor, labels: Tensor, probes: Sequence[Probe]) -> Tensor:
    if setting.norm != 2:
        raise ProofFailure("an ellipsoid proves L2 radii only")
    whole = relax(setting.graph, Section(0, 0, setting.graph.output.index), {})
    if whole.largest_matrix(unfactored=True) > MOST_ENTRIES:
        raise ProofFailure("the model is too large for an anchored ellipsoid")

    def radii(sample: Tensor, specs: Tensor, stored: Mapping[str, Tensor], radius: float) -> Tensor:
        return Anchored(setting, sample, radius).radii(
            specs, lambda sector: [stored[sector.key]] if sector.key in stored else []
        )

    specs = setting.classifier.margins(labels)
    return torch.stack(
        [radii(x[i], specs[i], probe.parameters, probe.radius) for i, probe in enumerate(probes)]
    )


ROUTES: dict[str, Route] = {
    CONSTANTS: Route("constant-radius", _by_constants),
    CROWN: Route("crown-radius", _by_crown),
    OPTIMISED: Route("crown-radius", _by_crown),
    ANCHORED: Route("anchored-radius", _by_ellipsoid),
}


@torch.no_grad()
def proved_radii(setting: Setting, x: Tensor, labels: Tensor, probes: Sequence[Sequence[Probe]]) -> Tensor:
    """The radius that each sample's probes prove together: for every rival class, the best of them."""
    best = x.new_zeros(len(x), setting.classifier.margin_count)
    for route, check in ROUTES.items():
        pairs = [
            (sample, probe) for sample, own in enumerate(probes) for probe in own if probe.route == route
        ]
        for first in range(0, len(pairs), setting.chunk_size):
            owners, chunk = zip(*pairs[first : first + setting.chunk_size], strict=True)
            samples = torch.tensor(owners, device=x.device)
            radii = check(setting, x[samples], labels[samples], chunk)
            best.scatter_reduce_(0, samples[:, None].expand_as(radii), radii, "amax")
    return best.amin(1)
