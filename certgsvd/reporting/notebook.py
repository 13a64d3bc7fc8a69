"""A result as HTML for a notebook's cell, and as one figure."""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import rich.console
import torch
from matplotlib.figure import Figure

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
from certgsvd.blackbox.estimation import EstimatedGSVD
from certgsvd.blackbox.query_attack import Attacks
from certgsvd.core.certificate.schema import LipschitzClaim
from certgsvd.core.claims.properties import Statement
from certgsvd.core.errors import InputError
from certgsvd.frontends.spool import IN_MEMORY
from certgsvd.options import norm_key
from certgsvd.reporting import black_box, diagnostics, hardening, page, pictures, plots, terminal
from certgsvd.reporting.black_box_figures import plot_roc, plot_spectra
from certgsvd.reporting.derivatives import DerivativeTable
from certgsvd.reporting.figures import plot_bias, plot_pullbacks
from certgsvd.reporting.headlines import headline
from certgsvd.reporting.outline import Plot, Series
from certgsvd.reporting.plots import FOUND, PROVED
from certgsvd.reporting.ranges import RangeTable
from certgsvd.reporting.scope import brackets_of
from certgsvd.reporting.sections import SECTIONS
from certgsvd.reporting.spectrum_figures import plot_against_radius, plot_gsvd
from certgsvd.reporting.stored import Stored, read
from certgsvd.reporting.text import assumed
from certgsvd.storage.certificates import Certifiable, Verified
from certgsvd.svdnet.bias import Bias
from certgsvd.svdnet.pullbacks import Pullbacks
from certgsvd.training.hardening import Hardened

TEXT_WIDTH = 100


def as_html(result: Any) -> str:
    """The result's section of a report. Without a certificate, what the terminal shows, above its figure."""
    title = f"{type(result).__name__} {headline(result)}"
    if stored := _stored(result):
        document = stored.certificate.document
        section = SECTIONS[stored.claim.kind](stored)
        notes = [*document.notes, *assumed(document.model.assumptions)]
        title = f"{document.model.name}: {section.title}"
        return page.fragment(replace(section, title=title, claim=stored.statement, notes=notes))
    text = io.StringIO()
    if display := _entry(TEXTS, result):
        rich.console.Console(file=text, width=TEXT_WIDTH, force_jupyter=False, color_system=None).print(
            display(result)
        )
    try:
        picture = pictures.as_url(plot(result, None))
    except InputError:  # Pullbacks that are no images.
        picture = ""
    return page.plain_fragment(title, text.getvalue(), picture)


def plot(result: Any, path: str | Path | None) -> Figure:
    if draw := _entry(FIGURES, result):
        return draw(result, path)
    chart = _entry(CHARTS, result)(result)
    with pictures.drawing(path, 5.6, 3.9) as figure:
        pictures.draw(chart, figure)
        figure.suptitle(chart.title, fontsize=12)
        if len(chart.series) > 1:
            figure.legend(handles=pictures.keys(chart), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _entry(table: dict[type, Any], result: object) -> Any:
    return next((table[kind] for kind in type(result).__mro__ if kind in table), None)


def _stored(result: Any) -> Stored | None:
    # A certificate would copy all the samples into memory.
    if not isinstance(result, Certifiable | Verified) or (
        isinstance(result, Radii) and result.x.nbytes > IN_MEMORY
    ):
        return None
    try:
        return read(result)
    except InputError:
        return None


def _bound(bound: LipschitzBound) -> Plot:
    growth = plots.growth_plot(bound.growth()) if bound.norm == 2 else None
    return growth or plots.bracket_plot(bound.lower, bound.upper, norm_key(bound.norm))


def _radii(radii: Radii) -> Plot:
    label = "Certified" if radii.certified else "Unchecked"
    curve = brackets_of(radii), len(radii.radius), (label, PROVED), (plots.UNBROKEN, FOUND)
    return plots.accuracy_plot([curve], norm_key(radii.norm))


def _verified(certificate: Verified) -> Plot:
    stored = read(certificate)
    if chart := SECTIONS[stored.claim.kind](stored).plot:
        return chart
    if isinstance(claim := stored.claim, LipschitzClaim):
        return plots.bracket_plot(claim.lower, float(claim.upper), claim.norm)
    stated = Statement.stored(certificate, claim)
    return plots.box_plot(stated.low, stated.high, certificate.tensors.get("counterexample"))


def _hardened(result: Hardened) -> Plot:
    bounds = [own.bound for own in (result.before, result.after)]
    ends = torch.tensor([[0.0, 0.0, bound.lower, bound.upper] for bound in bounds], dtype=torch.float64)
    return plots.interval_plot("L2 Lipschitz constant", "", ["before", "after"], ends, ("Bound", "Witness"))


def _attacks(attacks: Attacks) -> Plot:
    distances = attacks.distance[attacks.found].sort().values.tolist()
    series = Series("", distances, range(1, len(distances) + 1), FOUND)
    return Plot("points", "Samples that the attack breaks", "", "L2 distance", "samples", [series])


def _distances(found: Distances) -> Plot:
    lower, upper = found.lower.flatten(), found.upper.flatten()
    ends = torch.stack([lower, lower * torch.nan, lower * torch.nan, upper], 1)
    return plots.interval_plot("Distance from the anchor", "target", range(len(ends)), ends, ("Proved",))


def _coordinates(found: Coordinates) -> Plot:
    first, second = torch.nn.functional.pad(found.values, (0, 1))[:, :2].T.tolist()
    return Plot(
        "points",
        "The first two coordinates",
        "",
        "v₁",
        "v₂",
        [Series("", first, second, PROVED, joined=False)],
    )


CHARTS: dict[type, Callable[[Any], Plot]] = {
    LipschitzBound: _bound,
    Radii: _radii,
    Ranges: lambda ranges: plots.range_plot(RangeTable.of(ranges)),
    Jacobian: lambda found: plots.heat_map(DerivativeTable.of(found)),
    Answer: lambda answer: plots.box_plot(answer.claim.low, answer.claim.high, answer.counterexample),
    Verified: _verified,
    Decomposition: lambda svd: plots.spectrum_plot([plots.spectrum_series(svd.sigma, "σ", PROVED)]),
    Distances: _distances,
    Coordinates: _coordinates,
    Attacks: _attacks,
    Hardened: _hardened,
}
FIGURES: dict[type, Callable[..., Figure]] = {
    CertifiedGSVD: plot_gsvd,
    EstimatedGSVD: plot_spectra,
    Spectra: plot_against_radius,
    Detection: plot_roc,
    Bias: plot_bias,
    Pullbacks: plot_pullbacks,
}
TEXTS: dict[type, Callable[[Any], rich.console.RenderableType]] = {
    Radii: terminal.of_radii,
    Answer: terminal.of_answer,
    Spectra: terminal.of_spectra,
    EstimatedGSVD: lambda svd: black_box.estimate_display(svd, None, ()),
    Attacks: lambda attacks: black_box.attack_display(attacks, None, ()),
    Bias: lambda bias: diagnostics.bias_display(bias, "The spectrum", False, True),
    Hardened: lambda result: hardening.for_terminal(result, None),
}
