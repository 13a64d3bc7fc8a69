"""The outline of a report on one checkpoint: a section for each certificate."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from certgsvd.core.certificate.schema import PropertyShape, SampleClaim
from certgsvd.core.claims.trees import TREES
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.reporting import derivatives, spectra
from certgsvd.reporting.advice import advise
from certgsvd.reporting.blocks import Breakdown
from certgsvd.reporting.claims import NORM_NAMES, attack_text, label_text, lipschitz_title, reached_text
from certgsvd.reporting.outline import Chapter, Exhibit, Figure, Section, Table
from certgsvd.reporting.pictures import as_image
from certgsvd.reporting.plots import (
    FOUND,
    PROVED,
    UNBROKEN,
    accuracy_plot,
    growth_plot,
    heat_map,
    range_plot,
    slopes_plot,
)
from certgsvd.reporting.property_sections import property_section, refutation_section
from certgsvd.reporting.ranges import HEADINGS
from certgsvd.reporting.stored import Checkpoint, Stored, short_digest
from certgsvd.reporting.text import NAME_SHOWN, ROWS_SHOWN, clipped, one_by_one

EXHIBITS_SHOWN, NOTES_SHOWN, OUTPUTS_SHOWN, DERIVATIVES_SHOWN = 6, 20, 100, 25
FORMULA_SHOWN, NOTE_SHOWN = 4000, 1000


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
    written = stored.certificate.document.notes[:NOTES_SHOWN]
    notes = [f"From the author, not checked: {clipped(note, NOTE_SHOWN)}" for note in written]
    if stored.path is None:
        notes.append("This result was not read from a file. Its save method writes the CERTIFICATE.")
    option = " --property PROPERTY" * isinstance(stored.claim, PropertyShape)
    return replace(
        SECTIONS[stored.claim.kind](stored),
        claim=stored.statement,
        notes=notes,
        command=f"certgsvd verify {shlex.quote('./' * path.startswith('-') + path)} MODEL{option}",
    )


def _lipschitz(stored: Stored) -> Section:
    bracket, breakdown = stored.bracket, stored.blocks
    method = (
        "by splitting the domain" if stored.certificate.group(TREES) else f"by the {bracket.method} method"
    )
    return Section(
        lipschitz_title(stored.claim.norm),
        figures=[
            Figure("Upper bound", text_up(bracket.upper), method),
            Figure("Witness", text_down(bracket.lower), "the steepest slope found"),
            Figure("Gap", bracket.gap_text, "bound over witness"),
        ],
        advice=advise(bracket),
        plot=growth_plot(breakdown.growth),
        table=_costliest(breakdown),
        formula=_formula(breakdown),
    )


def _costliest(breakdown: Breakdown) -> Table | None:
    blocks = breakdown.rows
    rows = [
        (clipped(one_by_one(b.name), NAME_SHOWN), clipped(one_by_one(b.op), NAME_SHOWN), text_up(b.bound))
        + (() if b.decades is None else (f"{b.decades:+.2f}",))
        for b in blocks[:ROWS_SHOWN]
    ]
    if not rows:
        return None
    caption = "A block's decades are its part of log₁₀ of the block rules' bound."
    if blocks[0].decades is None:
        caption = "Only the linear blocks are shown."
    if not breakdown.formula:
        total = "" if breakdown.total is None else f" That bound is {text_up(breakdown.total)}."
        caption += f"{total} For all figures, convert this older certificate with certgsvd verify -o."
    return Table("Costliest blocks", ("Layers", "Ops", "Bound", "Decades")[: len(rows[0])], rows, 2, caption)


def _formula(breakdown: Breakdown) -> str:
    if not breakdown.formula or breakdown.total is None:
        return ""
    return f"{text_up(breakdown.total)} ≥ {clipped(breakdown.formula, FORMULA_SHOWN)}"


def _gsvd(stored: Stored) -> Section:
    table = stored.spectrum
    images = [as_image(direction) for direction in table.directions[:ROWS_SHOWN]]
    exhibits = [
        Exhibit(
            f"Direction {row[0]}",
            f"slope {text_down(seen, 4)}",
            image,
            None,
            signed=True,
        )
        for row, seen, image in zip(table.rows, table.seen.tolist(), images, strict=False)
        if image is not None and seen
    ]
    return Section(
        table.title,
        figures=[
            Figure("Largest σ", text_up(float(table.sigma[0])), f"by the {table.method}"),
            Figure(
                "Smallest σ",
                text_up(float(table.sigma[-1])),
                f"of {len(table.sigma)}, at slack {table.claim.slack}",
            ),
            Figure("Gap", table.gap_text, "the median slope proved over that seen"),
        ],
        advice=advise(table.spectrum),
        plot=slopes_plot(table),
        table=Table("Largest singular values", spectra.HEADINGS, table.rows[:ROWS_SHOWN]),
        exhibits=exhibits,
        exhibits_title="Input directions",
        exhibits_caption="Each is the difference between the two inputs of a witness.",
    )


def _radius(stored: Stored) -> Section:
    norm, count, eps = NORM_NAMES[stored.claim.norm], len(stored.claim.samples), stored.eps
    labelled, correct = stored.scope.labelled, len(stored.correct)
    over = "misclassified samples count as 0" if labelled else f"over {count} samples"
    figures = [Figure("Mean radius", stored.mean_radius, over)]
    if labelled:
        remark = f"{correct} of {count} samples{stored.scope.predicted_in}"
        figures.append(Figure("Accuracy", stored.share(correct), remark))
    if eps is not None:
        certified, broken = (
            stored.certified_at(eps),
            sum(attack <= eps for _, attack in stored.brackets.pairs),
        )
        remark = f"{broken} falsified, {correct - certified - broken} unknown"
        figures.append(Figure(f"Certified at {eps}", stored.share(certified), remark))
    elif all(s.eps for s in stored.claim.samples):
        certified = sum(s.radius >= (s.eps or 0) for s in stored.correct.values())
        figures.append(Figure("Certified", stored.share(certified), "at each sample's own eps"))
    names, reaches = stored.claim.classes, any(_reached(s) is not None for s in stored.correct.values())
    weakest = sorted(stored.correct.items(), key=lambda item: item[1].radius)[:ROWS_SHOWN]
    rows = [
        (
            str(index),
            s.route,
            label_text(s.label, names),
            text_down(s.radius, 4),
            attack_text(s.attack_radius, 4),
            *[reached_text(_reached(s), names)] * reaches,
        )
        for index, s in weakest
    ]
    headings = ("Sample", "Route", stored.scope.kept.capitalize(), "Radius", "Attack", *["Reaches"] * reaches)
    return Section(
        f"{norm} robustness",
        figures=figures,
        advice=advise(stored.brackets),
        plot=accuracy_plot(
            [(stored.brackets, count, ("Certified", PROVED), (UNBROKEN, FOUND))], stored.claim.norm
        ),
        table=Table("Least robust samples", headings, rows, 2) if rows else None,
        exhibits=_exhibits(stored, weakest[:EXHIBITS_SHOWN]),
        exhibits_title="The least robust samples and their counterexamples",
        exhibits_caption="The model decides otherwise on the attacked image.",
    )


def _reached(sample: SampleClaim) -> int | None:
    """`verify` checks it only beside a counterexample."""
    return sample.reached if sample.attacked else None


def _exhibits(stored: Stored, weakest: Sequence[tuple[int, SampleClaim]]) -> list[Exhibit]:
    tensors, exhibits = stored.certificate.tensors, []
    points = stored.certificate.counterexamples(stored.claim.samples)
    for index, claim in weakest:
        if (image := as_image(tensors["samples"][index])) is not None:
            attack = None if claim.attack_radius is None else as_image(points[index])
            caption = f"radius {text_down(claim.radius, 4)}, attack {attack_text(claim.attack_radius, 4)}"
            title = f"Sample {index}, {stored.scope.kept} {label_text(claim.label, stored.claim.classes)}"
            if reached := reached_text(_reached(claim), stored.claim.classes):
                title += f" → {reached}"
            exhibits.append(Exhibit(title, caption, image, attack))
    return exhibits


def _range(stored: Stored) -> Section:
    ranges, rows = stored.ranges, stored.ranges.rows
    caption = f"The first {OUTPUTS_SHOWN} of {len(rows):,} outputs. " * (len(rows) > OUTPUTS_SHOWN)
    caption += "Each output's least and greatest value lie between the proved and the attained one."
    return Section(
        "Output ranges",
        figures=[
            Figure("All outputs", ranges.hull, "proved"),
            Figure("Gap", ranges.gap_text, "proved width over attained, at most"),
        ],
        advice=ranges.advice(),
        plot=range_plot(ranges),
        table=Table("Ranges", HEADINGS, rows[:OUTPUTS_SHOWN], caption=caption),
    )


def _jacobian(stored: Stored) -> Section:
    table = stored.derivatives
    caption = f"The first {DERIVATIVES_SHOWN} of {table.count:,}. " * (table.count > DERIVATIVES_SHOWN)
    caption += "Each one's least and greatest value lie between the proved and the attained one."
    return Section(
        "Partial derivatives",
        figures=[
            Figure("All derivatives", table.hull, "proved"),
            Figure("Monotone", f"{table.signed:,} of {table.count:,}", "cannot change sign"),
            Figure("Gap", table.gap_text, "of an output's steepest slope, at most"),
        ],
        advice=table.advice(),
        plot=heat_map(table),
        table=Table("Derivatives", derivatives.HEADINGS, table.rows(DERIVATIVES_SHOWN, 4), 2, caption),
    )


SECTIONS: dict[str, Callable[[Stored], Section]] = {
    "lipschitz": _lipschitz,
    "gsvd": _gsvd,
    "anchored-gsvd": _gsvd,
    "radius": _radius,
    "range": _range,
    "jacobian": _jacobian,
    "property": property_section,
    "refutation": refutation_section,
}
