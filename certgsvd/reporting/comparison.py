"""Checkpoints side by side: a table and a shared plot for each kind of claim that several of them make."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from certgsvd.core.certificate.digest import digest
from certgsvd.core.rigor.scalar import UpperBound, text_down, text_up
from certgsvd.domains import in_words
from certgsvd.reporting.claims import NORM_NAMES, lipschitz_title
from certgsvd.reporting.outline import Chapter, Plot, Section, Series, Table
from certgsvd.reporting.plots import accuracy_plot, spectrum_plot, spectrum_series
from certgsvd.reporting.property_sections import verdicts_section
from certgsvd.reporting.scope import normalisation
from certgsvd.reporting.stored import Checkpoint, Stored

# As many as there are colours that can be told apart.
MOST_CURVES = 8

Entries = Sequence[tuple[str, Stored]]


def chapter(checkpoints: Sequence[Checkpoint]) -> Chapter:
    kinds: dict[tuple[str, str], list[tuple[str, Stored]]] = defaultdict(list)
    for checkpoint in checkpoints:
        for stored in checkpoint.certificates:
            kind = "property" if stored.claim.kind == "refutation" else stored.claim.kind
            kinds[kind, getattr(stored.claim, "norm", "")].append((checkpoint.label, stored))
    sections = [
        verdicts_section(entries)
        if kind == "property"
        else replace(COMPARISONS[kind](_told_apart(entries)), notes=_caveats(_told_apart(entries)))
        for (kind, _), entries in kinds.items()
        if len({label for label, _ in entries}) > 1
    ]
    summary = f"{len(checkpoints)} checkpoints, told apart by the digest of graph and weights."
    if not sections:
        summary += " No two have the same kind of certificate, so there is nothing to compare."
    return Chapter("Comparison", summary, sections)


def _told_apart(entries: Entries) -> Entries:
    """Where a checkpoint has several certificates of one kind, each is named by its file too."""
    uses = Counter(label for label, _ in entries)
    return [
        (f"{label}, {stored.path}" if uses[label] > 1 and stored.path else label, stored)
        for label, stored in entries
    ]


def _caveats(entries: Entries) -> list[str]:
    settings = [_setting(stored) for _, stored in entries]
    differing = [key for key in settings[0] if any(own[key] != settings[0][key] for own in settings)]
    notes = [f"Not like for like: these certificates differ in their {', '.join(differing)}."] * bool(
        differing
    )
    if entries[0][1].claim.kind == "radius":
        scopes = [(label, str(stored.scope)) for label, stored in entries]
        shared = len({scope for _, scope in scopes}) == 1
        notes += [scopes[0][1]] if shared else [f"{label}: {scope}" for label, scope in scopes]
    if len(entries) > MOST_CURVES and entries[0][1].claim.kind in ("gsvd", "anchored-gsvd", "radius"):
        notes.append(f"The plot shows the first {MOST_CURVES} of {len(entries)} certificates.")
    return notes


def _setting(stored: Stored) -> dict[str, object]:
    certificate, claim = stored.certificate, stored.claim
    domain, subject = certificate.domain, certificate.document.model
    samples = certificate.tensors["samples"].double().flatten() if claim.kind == "radius" else None
    ends = [end if end is None else end.flatten() for end in (domain.low, domain.high, domain.center)]
    return {
        "domain": digest([*ends, domain.within]),
        "samples": digest([samples]),
        "normalisation": normalisation(subject.mean, subject.std),
        "labels": claim.kind == "radius" and stored.scope.labelled and [s.label for s in claim.samples],
        "decision rule": getattr(claim, "rule", None),
        "eps": (
            stored.eps,
            bool(getattr(claim, "eps_only", None)),
            [s.eps for s in getattr(claim, "samples", ()) if s.eps],
        ),
        "arithmetic": getattr(claim, "arithmetic", None),
        "slack": getattr(claim, "slack", None),
        "objective": getattr(claim, "objective", None) == "volume",
        "anchor": claim.kind == "anchored-gsvd"
        and digest([certificate.tensors["anchor"].double().flatten()]),
    }


def _lipschitz(entries: Entries) -> Section:
    brackets = [stored.bracket for _, stored in entries]
    rows = [
        (label, text_up(b.upper), text_down(b.lower), b.gap_text, in_words(stored.certificate.domain))
        for (label, stored), b in zip(entries, brackets, strict=True)
    ]
    uppers = {place: UpperBound.of(b.upper).log10 for place, b in enumerate(brackets) if b.upper}
    lowers = {place: math.log10(b.lower) for place, b in enumerate(brackets) if b.lower}
    series = [
        Series("Upper bound", list(uppers), list(uppers.values()), 0),
        Series("Witness", list(lowers), list(lowers.values()), 1, dashed=True),
    ]
    caption, names = "Each checkpoint's constant lies between its two marks.", [label for label, _ in entries]
    norm = entries[0][1].claim.norm
    return Section(
        lipschitz_title(norm),
        plot=Plot("layers", "Brackets", caption, "", f"{NORM_NAMES[norm]} Lipschitz constant", series, names),
        table=Table("Bounds", ("Checkpoint", "Bound", "Witness", "Gap", "Domain"), rows, 1),
    )


def _gsvd(entries: Entries) -> Section:
    rows = [
        (
            label,
            stored.spectrum.method,
            text_up(float(stored.spectrum.sigma[0])),
            text_up(float(stored.spectrum.sigma[-1])),
        )
        for label, stored in entries
    ]
    series = [
        spectrum_series(stored.spectrum.sigma, label, i)
        for i, (label, stored) in enumerate(entries[:MOST_CURVES])
    ]
    table = Table("Singular values", ("Checkpoint", "Method", "Largest", "Smallest"), rows, 2)
    return Section(entries[0][1].spectrum.title, plot=spectrum_plot(series), table=table)


def _radius(entries: Entries) -> Section:
    levels = sorted({stored.eps for _, stored in entries if stored.eps is not None})
    labelled = all(stored.scope.labelled for _, stored in entries)
    rows = [
        (
            label,
            *[stored.share(len(stored.correct))] * labelled,
            stored.mean_radius,
            *(stored.share(stored.certified_at(eps)) for eps in levels),
        )
        for label, stored in entries
    ]
    headings = (
        "Checkpoint",
        *["Accuracy"] * labelled,
        "Mean radius",
        *(f"Certified at {eps}" for eps in levels),
    )
    curves = [
        (stored.brackets, len(stored.claim.samples), (label, i), ("", i))
        for i, (label, stored) in enumerate(entries[:MOST_CURVES])
    ]
    title = f"{NORM_NAMES[entries[0][1].claim.norm]} robustness"
    return Section(
        title, plot=accuracy_plot(curves, entries[0][1].claim.norm), table=Table("Radii", headings, rows, 1)
    )


def _range(entries: Entries) -> Section:
    rows = [(label, s.ranges.scope, s.ranges.hull, s.ranges.gap_text) for label, s in entries]
    return Section(
        "Output ranges", table=Table("Ranges", ("Checkpoint", "On", "All outputs", "Gap"), rows, 2)
    )


def _jacobian(entries: Entries) -> Section:
    tables = [(label, stored.derivatives) for label, stored in entries]
    rows = [
        (label, in_words(t.domain), t.hull, f"{t.signed} of {t.count}", t.gap_text) for label, t in tables
    ]
    headings = ("Checkpoint", "On", "All derivatives", "Monotone", "Gap")
    return Section("Partial derivatives", table=Table("Derivatives", headings, rows, 2))


COMPARISONS: dict[str, Callable[[Entries], Section]] = {
    "lipschitz": _lipschitz,
    "gsvd": _gsvd,
    "anchored-gsvd": _gsvd,
    "radius": _radius,
    "range": _range,
    "jacobian": _jacobian,
}
