"""The outline of a report on one checkpoint: a section for each certificate."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
from torch import Tensor

from certgsvd.certificate.schema import SampleClaim
from certgsvd.reporting.advice import Bracket, advise
from certgsvd.reporting.claims import NORM_NAMES
from certgsvd.reporting.outline import Chapter, Exhibit, Figure, Plot, Section, Series, Table
from certgsvd.reporting.stored import NAME_SHOWN, Checkpoint, LayerDetail, Stored, short_digest
from certgsvd.reporting.text import clipped
from certgsvd.rigor.scalar import text_down, text_up

ROWS_SHOWN, EXHIBITS_SHOWN, LAYERS_SHOWN, NOTES_SHOWN = 10, 6, 64, 20
FORMULA_SHOWN, NOTE_SHOWN = 4000, 1000
CURVE_POINTS = 400
LEAST_IMAGE_SIDE = 8
PROVED, FOUND, BLOCKS = 0, 1, -1


def chapter(checkpoint: Checkpoint) -> Chapter:
    documents = [stored.certificate.document for stored in checkpoint.certificates]
    subject = documents[0].model
    assumptions = list(dict.fromkeys(line for document in documents for line in document.model.assumptions))
    summary = (
        f"Inputs of shape {'×'.join(map(str, subject.input_shape)) or 1}, outputs of size {subject.outputs}. "
        f"The model's digest begins {short_digest(checkpoint.certificates[0])}."
    )
    if not assumptions:
        summary += " No further assumption is stated."
    return Chapter(checkpoint.label, summary, list(map(_section, checkpoint.certificates)), assumptions)


def _section(stored: Stored) -> Section:
    path = stored.path or "CERTIFICATE"
    notes = [clipped(note, NOTE_SHOWN) for note in stored.details.notes[:NOTES_SHOWN]]
    if stored.path is None:
        notes.append("This result was not read from a file. Its save method writes the CERTIFICATE.")
    return replace(
        SECTIONS[stored.claim.kind](stored),
        claim=stored.statement,
        notes=notes,
        command=f"certgsvd verify {shlex.quote('./' * path.startswith('-') + path)} MODEL",
    )


def gap_text(bracket: Bracket) -> str:
    return "unknown" if bracket.gap is None else f"{text_up(bracket.gap, 3)}×"


def _lipschitz(stored: Stored) -> Section:
    bracket, details = stored.bracket, stored.details
    costly = sorted((b for b in details.blocks if Decimal(b.bound) != 1), key=lambda block: -block.decades)
    rows = [
        (
            clipped(b.name, NAME_SHOWN),
            clipped(b.op, NAME_SHOWN),
            text_up(Decimal(b.bound)),
            f"{b.decades:+.2f}",
        )
        for b in costly[:ROWS_SHOWN]
    ]
    caption = "A block's decades are its part of log₁₀ of the block rules' bound."
    total = f"{text_up(Decimal(details.block_bound))} ≥ " if details.block_bound else ""
    method = f"by the {clipped(details.method, NAME_SHOWN)} method" if details.method else "on the domain"
    return Section(
        "Lipschitz constant",
        figures=[
            Figure("Upper bound", text_up(bracket.upper), method),
            Figure("Witness", text_down(bracket.lower), "the steepest slope found"),
            Figure("Gap", gap_text(bracket), "bound over witness"),
        ],
        advice=advise(bracket),
        plot=_growth_plot(details.growth),
        table=Table("Costliest blocks", ("Block", "Op", "Bound", "Decades"), rows, 2, caption)
        if rows
        else None,
        formula=details.formula and total + clipped(details.formula, FORMULA_SHOWN),
    )


def _growth_plot(growth: Sequence[LayerDetail]) -> Plot | None:
    layers = growth[::-1][:: max(-(-len(growth) // LAYERS_SHOWN), 1)][::-1]
    curves = [
        ("Block rules", [layer.blocks for layer in layers], BLOCKS),
        ("Bound", [layer.bound for layer in layers], PROVED),
        ("Witness", [layer.witness for layer in layers], FOUND),
    ]
    series = []
    for label, values, colour in curves:
        known = {place: value for place, value in enumerate([0.0, *values]) if value is not None}
        if len(known) > 1:
            series.append(Series(label, list(known), list(known.values()), colour, dashed=colour != PROVED))
    if not series:
        return None
    caption = (
        "Tightness is lost where the bound pulls away from the witness. "
        "Values at inner layers are estimates, not part of the claim."
    )
    names = ["input", *(layer.name for layer in layers)]
    return Plot("layers", "Growth through the layers", caption, "", "gain from the input", series, names)


def _gsvd(stored: Stored) -> Section:
    sigma, U = stored.spectrum.sigma, stored.certificate.tensors["U"]
    rows = [
        (str(rank + 1), text_up(value), str(int(U[:, rank].abs().argmax())))
        for rank, value in enumerate(sigma[:ROWS_SHOWN])
    ]
    return Section(
        "Generalized SVD",
        figures=[
            Figure("Largest σ", text_up(sigma[0]), f"by the {stored.claim.construction} construction"),
            Figure("Smallest σ", text_up(sigma[-1]), f"of {len(sigma)}"),
            Figure("Slack", str(stored.claim.slack), "trades σ against distortion"),
        ],
        advice=advise(stored.spectrum),
        plot=spectrum_plot([spectrum_series(stored, "σ", PROVED)]),
        table=Table("Largest singular values", ("i", "σ", "Mostly output"), rows),
    )


def spectrum_series(stored: Stored, label: str, colour: int) -> Series:
    decades = [math.log10(value) for value in stored.spectrum.sigma if value]
    return Series(label, range(1, len(decades) + 1), decades, colour)


def spectrum_plot(series: Sequence[Series]) -> Plot:
    caption = "Along column i of U, the output moves from f(x₀) at most σᵢ times as far as x is from x₀."
    return Plot("ranks", "Spectrum", caption, "i", "σ", series)


def _radius(stored: Stored) -> Section:
    norm, count, eps = NORM_NAMES[stored.claim.norm], len(stored.claim.samples), stored.details.eps
    figures = [
        Figure("Mean radius", stored.mean_radius, "misclassified samples count as 0"),
        Figure("Accuracy", stored.share(len(stored.correct)), f"{len(stored.correct)} of {count} samples"),
    ]
    if eps is not None:
        certified, broken = stored.certified_at(eps), sum(attack <= eps for _, attack in stored.reach.pairs)
        remark = f"{broken} falsified, {len(stored.correct) - certified - broken} unknown"
        figures.append(Figure(f"Certified at {eps}", stored.share(certified), remark))
    weakest = sorted(stored.correct.items(), key=lambda item: item[1].radius)[:ROWS_SHOWN]
    rows = [
        (
            str(index),
            s.probes[0].route if s.probes else "none",
            str(s.label),
            text_down(s.radius, 4),
            _attack(s),
        )
        for index, s in weakest
    ]
    headings = ("Sample", "Route", "Label", "Radius", "Attack")
    return Section(
        f"{norm} robustness",
        figures=figures,
        advice=advise(stored.reach),
        plot=accuracy_plot([(stored, ("Certified", PROVED), ("Not broken by the attack", FOUND))]),
        table=Table("Least robust samples", headings, rows, 2) if rows else None,
        exhibits=_exhibits(stored, weakest[:EXHIBITS_SHOWN]),
    )


def _attack(sample: SampleClaim) -> str:
    return "none found" if sample.attack_radius is None else text_up(sample.attack_radius, 4)


def accuracy_plot(curves: Sequence[tuple[Stored, tuple[str, int], tuple[str, int]]]) -> Plot:
    """Each certificate comes with a label and a colour for its proved curve, and for its attack's."""
    first = curves[0][0]
    pairs = [pair for stored, *_ in curves for pair in stored.reach.pairs]
    # A few very robust samples must not squeeze all others against the axis.
    ends = sorted(attack if math.isfinite(attack) else proved for proved, attack in pairs) or [0.0]
    end = 1.15 * min(max(ends[len(ends) * 19 // 20], first.details.eps or 0) or 1, 1e300)
    grid = np.linspace(0, max(end, 1e-280), CURVE_POINTS)[1:]
    series = []
    for stored, (proved_label, proved_colour), (attack_label, attack_colour) in curves:
        proved, attacks = np.sort(np.reshape(stored.reach.pairs, (-1, 2)), axis=0).T
        # Each step takes its worse end, so the proved curve never lies above the truth, nor the other below.
        certified = len(proved) - np.searchsorted(proved, [grid[0], *grid])
        unbroken = len(attacks) - np.searchsorted(attacks, [0, 0, *grid[:-1]], side="right")
        x, count = [0, *grid.tolist()], len(stored.claim.samples)
        series += [
            Series(proved_label, x, (certified / count).tolist(), proved_colour),
            Series(attack_label, x, (unbroken / count).tolist(), attack_colour, dashed=True),
        ]
    caption = "The true robust accuracy lies between the certified curve and the attack's, dashed, above it."
    if first.details.eps is not None:
        caption += " The search aimed at eps, so more may be provable at other radii."
    x_label = f"{NORM_NAMES[first.claim.norm]} radius"
    return Plot("accuracy", "Accuracy against radius", caption, x_label, "", series, eps=first.details.eps)


def _exhibits(stored: Stored, weakest: Sequence[tuple[int, SampleClaim]]) -> list[Exhibit]:
    tensors, exhibits = stored.certificate.tensors, []
    for index, claim in weakest:
        if (image := as_image(tensors["samples"][index])) is not None:
            attack = None if claim.attack_radius is None else as_image(tensors["counterexamples"][index])
            caption = f"radius {text_down(claim.radius, 4)}, attack {_attack(claim)}"
            exhibits.append(Exhibit(f"Sample {index}, label {claim.label}", caption, image, attack))
    return exhibits


def as_image(sample: Tensor) -> Tensor | None:
    """As (height, width, channels), if the shape is that of a grey or colour image."""
    sample = sample.squeeze().double()
    if sample.ndim == 2:
        sample = sample[..., None]
    elif sample.ndim == 3 and len(sample) == 3:
        sample = sample.permute(1, 2, 0)
    is_image = sample.ndim == 3 and sample.shape[2] in (1, 3) and min(sample.shape[:2]) >= LEAST_IMAGE_SIDE
    return sample if is_image else None


SECTIONS: dict[str, Callable[[Stored], Section]] = {"lipschitz": _lipschitz, "gsvd": _gsvd, "radius": _radius}
