"""Each result in one line. Bounds are rounded outwards, as everywhere."""

from functools import singledispatch

from certgsvd.analyses.gsvd.distances import Coordinates, Distances
from certgsvd.analyses.gsvd.lift import Decomposition
from certgsvd.analyses.gsvd.result import CertifiedGSVD
from certgsvd.analyses.gsvd.spectra import Spectra
from certgsvd.analyses.jacobians.result import Jacobian
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.analyses.prove.result import Answer
from certgsvd.analyses.radius.result import Radii
from certgsvd.analyses.ranges.result import Ranges
from certgsvd.blackbox.detector import Detection
from certgsvd.blackbox.query_attack import Attacks
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.domains import in_words
from certgsvd.options import norm_key
from certgsvd.reporting.claims import NORM_NAMES
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.ranges import RangeTable, above, below
from certgsvd.reporting.text import NAME_SHOWN, clipped, counted
from certgsvd.storage.certificates import Verified
from certgsvd.svdnet.bias import Bias
from certgsvd.svdnet.pullbacks import Pullbacks
from certgsvd.training.hardening import Hardened


@singledispatch
def headline(result: object) -> str:
    """What follows the name of the result's class."""
    raise NotImplementedError(type(result).__name__)


def _of(name: str) -> str:
    return f"of {clipped(name, NAME_SHOWN)}:"


@headline.register
def _bound(bound: LipschitzBound) -> str:
    constant = f"{NORM_NAMES[norm_key(bound.norm)]} constant on {in_words(bound.domain)}"
    return f"{_of(bound.network.name)} {text_down(bound.lower)} ≤ {constant} ≤ {bound.exact_upper}"


@headline.register
def _radii(radii: Radii) -> str:
    kind = f"{'certified' if radii.certified else 'unchecked'} {NORM_NAMES[norm_key(radii.norm)]}"
    said = f"mean {kind} radius {text_down(radii.mean_radius)} over {counted(len(radii.radius), 'sample')}"
    if radii.eps is not None and radii.certified:
        at = f"eps {radii.eps}" if isinstance(radii.eps, float) else "their own eps"
        said += f", {radii.status(radii.eps).count('certified'):,} certified at {at}"
    return f"{_of(radii.network.name)} {said}"


@headline.register
def _ranges(ranges: Ranges) -> str:
    hull, count = RangeTable.of(ranges).hull, counted(len(ranges.low), "output")
    return f"{_of(ranges.network.name)} {count} in {hull} on {in_words(ranges.domain)}"


@headline.register
def _jacobian(found: Jacobian) -> str:
    table = DerivativeTable.of(found)
    count = counted(table.count, "derivative")
    return f"{_of(found.network.name)} {count} in {table.hull} on {in_words(found.domain)}"


@headline.register
def _answer(answer: Answer) -> str:
    return f"{_of(answer.network.name)} {clipped(answer.claim.name, NAME_SHOWN)} is {answer.verdict}"


@headline.register
def _verified(certificate: Verified) -> str:
    return f"{_of(certificate.document.model.name)} a valid {certificate.document.claim.kind} certificate"


@headline.register
def _decomposition(svd: Decomposition) -> str:
    sigma = f"{len(svd.sigma):,} σ from {text_up(float(svd.sigma[0]))} to {text_up(float(svd.sigma[-1]))}"
    if isinstance(svd, CertifiedGSVD):
        return f"{_of(svd.network.name)} {sigma}, certified on {in_words(svd.domain)}"
    return f"with {sigma}, not certified"


@headline.register
def _spectra(found: Spectra) -> str:
    sizes = f"{counted(len(found.gsvds), 'anchor')} at {counted(len(found.radii), 'radius', 'radii')}"
    return f"{_of(found.gsvds[0][0].network.name)} {sizes}, slopes up to {above(float(found.slopes.max()))}"


@headline.register
def _distances(found: Distances) -> str:
    ends = (
        f"[{below(float(found.lower.min()))}, {above(float(found.upper.max()))}]"
        if found.lower.numel()
        else "[]"
    )
    return f"to {counted(found.lower.numel(), 'target')}, in {ends}"


@headline.register
def _coordinates(found: Coordinates) -> str:
    return f"of {counted(len(found.values), 'sample')}, with {found.values.shape[1]:,} each"


@headline.register
def _attacks(attacks: Attacks) -> str:
    changed = f"{len(attacks.found):,} of {counted(int(attacks.attacked.sum()), 'sample')} change class"
    return f"{_of(attacks.name)} {changed}, at a median distance of {attacks.median_distance:.4g}"


@headline.register
def _detection(found: Detection) -> str:
    return f"with AUC {found.lift.auc:.2f} by the lift, and {found.margin.auc:.2f} by the top two classes"


@headline.register
def _bias(bias: Bias) -> str:
    return (
        f"with effective rank {bias.effective_rank:.2f} of {len(bias.sigma)}, σ₁/σ₂ = {bias.sigma_ratio:.4g}"
    )


@headline.register
def _pullbacks(grid: Pullbacks) -> str:
    (rows, columns), error = grid.error.shape, float(grid.relative_error.median())
    return f"in a {rows}×{columns} grid, with a median relative error of {error:.1%}"


@headline.register
def _hardened(result: Hardened) -> str:
    before, after = result.before.bound, result.after.bound
    bounds = f"the L2 Lipschitz bound went from {before.exact_upper} to {after.exact_upper}"
    return f"{_of(after.network.name)} in {counted(result.epochs, 'epoch')}, {bounds}"
