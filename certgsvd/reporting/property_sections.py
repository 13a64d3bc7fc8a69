"""A report's sections on proofs and refutations of properties."""

from collections.abc import Sequence

import torch
from torch import Tensor

from certgsvd.core.certificate.digest import digest
from certgsvd.core.certificate.schema import PropertyClaim
from certgsvd.core.claims.properties import Statement
from certgsvd.core.claims.trees import stored_trees
from certgsvd.reporting.outline import Exhibit, Figure, Section, Table
from certgsvd.reporting.pictures import as_image
from certgsvd.reporting.properties import clause_text
from certgsvd.reporting.scope import ARITHMETIC_NAMES, normalisation
from certgsvd.reporting.stored import DIGEST_SHOWN, Stored
from certgsvd.reporting.text import NAME_SHOWN, ROWS_SHOWN, clipped, counted

# A box with more free inputs than this is only summed up.
RANGES_SHOWN = 6
NAMES = "X_i and Y_i are the entries of the flat input and output. Numbers are rounded."


def property_section(stored: Stored) -> Section:
    claim, stated = stored.claim, Statement.stored(stored.certificate, stored.claim)
    figures = [
        Figure("Verdict", "proved", f"in {ARITHMETIC_NAMES[claim.arithmetic]}"),
        Figure("Unsafe cases", f"{claim.clauses:,}", f"in {counted(claim.boxes, 'box', 'boxes')}"),
        Figure("Proof trees", f"{len(stored_trees(stored.certificate)):,}", "which rule out every case"),
    ]
    shown, rows, earlier = range(min(claim.clauses, ROWS_SHOWN)), [], None
    for number, box in zip(shown, stated.clauses.regions[:ROWS_SHOWN].tolist(), strict=True):
        inputs = "the same" if box == earlier else _box_text(stated.low[box], stated.high[box])
        rows.append((str(number), inputs, clause_text(stated.clauses, number)))
        earlier = box
    caption = f"The first {len(rows)} of {claim.clauses:,}. " * (len(rows) < claim.clauses)
    table = Table("What cannot happen", ("Case", "Inputs", "Condition"), rows, 3, f"{caption}{NAMES}")
    return Section(f"Property {clipped(claim.name, NAME_SHOWN)}", figures=figures, table=table)


def refutation_section(stored: Stored) -> Section:
    claim, stated = stored.claim, Statement.stored(stored.certificate, stored.claim)
    x, box = stored.certificate.tensors["counterexample"].double(), int(stated.clauses.regions[claim.clause])
    low, high = stated.low[box], stated.high[box]
    figures = [
        Figure("Verdict", "refuted", "by rounding" if claim.executed else "by a counterexample"),
        Figure("Unsafe case", str(claim.clause), clause_text(stated.clauses, claim.clause)),
    ]
    free = _free(low, high)
    rows = [
        (f"X_{place}", *(f"{float(part.flatten()[place]):.9g}" for part in (x, low, high)))
        for place in free[:ROWS_SHOWN].tolist()
    ]
    caption = f"It shows {len(rows)} of {x.numel():,} inputs, the first that the box leaves free. "
    table = Table(
        "The counterexample",
        ("Input", "Value", "From", "To"),
        rows,
        1,
        caption * (len(rows) < x.numel()) + NAMES,
    )
    middle, caption = as_image(low / 2 + high / 2), f"within {float((high - low).max()) / 2:.6g} of it"
    return Section(
        f"Property {clipped(claim.name, NAME_SHOWN)}",
        figures=figures,
        table=table if rows else None,
        exhibits=[]
        if middle is None
        else [Exhibit("The box's middle, and an input", caption, middle, as_image(x))],
        exhibits_title="The counterexample as an image",
        exhibits_caption="The attacked image violates the property.",
    )


def verdicts_section(entries: Sequence[tuple[str, Stored]]) -> Section:
    """The verdicts of several checkpoints, each with its label, property by property."""
    keyed = [(_key(stored), label, stored.claim) for label, stored in entries]
    order = {key: place for place, key in enumerate(dict.fromkeys(key for key, _, _ in keyed))}
    rows = [
        (
            clipped(claim.name, NAME_SHOWN),
            key,
            label,
            f"proved in {ARITHMETIC_NAMES[claim.arithmetic]}"
            if isinstance(claim, PropertyClaim)
            else "refuted",
        )
        for key, label, claim in sorted(keyed, key=lambda entry: order[entry[0]])
    ]
    caption = "Rows with one digest are about the same boxes, clauses and normalisation."
    table = Table("Verdicts", ("Property", "Digest", "Checkpoint", "Verdict"), rows, 4, caption)
    return Section("Properties", table=table)


def _key(stored: Stored) -> str:
    subject, stated = stored.certificate.document.model, Statement.stored(stored.certificate, stored.claim)
    whole = digest([stated.tensors, normalisation(subject.mean, subject.std)])
    return whole.removeprefix("sha256:")[:DIGEST_SHOWN]


def _free(low: Tensor, high: Tensor) -> Tensor:
    """The flat places of the inputs that are not pinned. A pinned decimal lies between two floats."""
    return (torch.nextafter(low, high) < high).flatten().nonzero()[:, 0]


def _box_text(low: Tensor, high: Tensor) -> str:
    free, low, high = _free(low, high).tolist(), low.flatten(), high.flatten()
    pinned = len(low) - len(free)
    if len(free) > RANGES_SHOWN:
        parts = [f"{len(free):,} free in ranges up to {float((high - low).max()):.6g} wide"]
    else:
        parts = [f"X_{place} in [{float(low[place]):.6g}, {float(high[place]):.6g}]" for place in free]
    return ", ".join(parts + [f"{pinned:,} pinned"] * bool(pinned))
