"""Results for a person at a terminal."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from torch import Tensor

from certgsvd.analyses.gsvd.result import GSVD, AnchoredGSVD
from certgsvd.analyses.gsvd.spectra import Spectra, proved_slopes
from certgsvd.analyses.jacobians.result import Jacobian, required_ends
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.analyses.prove.result import Answer
from certgsvd.analyses.radius.result import Radii
from certgsvd.analyses.ranges.result import Ranges
from certgsvd.core.graph.network import Network
from certgsvd.core.rigor.scalar import text_down, text_up
from certgsvd.domains import in_words
from certgsvd.options import norm_key
from certgsvd.reporting import derivatives, spectra
from certgsvd.reporting.advice import UNRECORDED, Advice, Bracket, Tried, advise
from certgsvd.reporting.claims import NORM_NAMES, attack_text, label_text, reached_text
from certgsvd.reporting.properties import finding, values
from certgsvd.reporting.ranges import HEADINGS, RangeTable
from certgsvd.reporting.scope import Scope, brackets_of, units
from certgsvd.reporting.spectra import SpectrumTable
from certgsvd.reporting.text import ROWS_SHOWN, assumed, counted, one_by_one, printable

FORMULA_SHOWN = 600


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 0) -> Table:
    """The first `text_columns` hold words, the rest numbers."""
    grid = Table(box=None, pad_edge=False)
    for column, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if column < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(line, row))
    return grid


def of_bound(
    bound: LipschitzBound, limit: float | None = None, remedy: str = "", tried: Tried = UNRECORDED
) -> RenderableType:
    lower, upper, where = text_down(bound.lower), bound.exact_upper, in_words(bound.domain)
    bracket = Bracket(bound.lower, upper.value, bound.method)
    gap = "" if bracket.gap is None else f": the gap is {bracket.gap_text}"
    costly = sorted((block for block in bound.blocks if block.bound != 1), key=lambda block: -block.decades)
    rows = [
        (one_by_one(block.name), one_by_one(block.op), str(block.exact_bound), f"{block.decades:+.2f}")
        for block in costly
    ]
    formula = str(bound.block_formula)
    formula = formula if len(formula) <= FORMULA_SHOWN else f"{formula[:FORMULA_SHOWN]}… (see --json)"
    method = f"Method: {bound.method}" + f", then {counted(bound.leaves, 'piece')} of the domain" * bool(
        bound.leaves
    )
    blocks = f" Block rules alone give {bound.block_bound} = {formula}"
    norm, in_l2 = NORM_NAMES[norm_key(bound.norm)], bound.norm == 2
    return paragraphs(
        [
            line(f"{bound.network.name}: {lower} ≤ {norm} Lipschitz constant ≤ {upper}", "bold"),
            line(f"On {where}, the exact output moves at most {upper} times as far as the input."),
            line(f"A pair of inputs moves it {lower} times as far{gap}."),
        ],
        _advice(advise(bracket, tried)),
        [line(f"{method}.{blocks * in_l2}")],
        first_rows(("Costliest blocks", "op", "bound", "decades"), rows * in_l2, text_columns=2),
        _remarks_on(bound.network, bound.notes),
        [line(remedy)] * bool(remedy),
        [] if limit is None else [verdict_line(f"--max {limit}", bound.verdict(limit))],
    )


def of_gsvd(svd: GSVD | AnchoredGSVD, tried: Tried = UNRECORDED) -> RenderableType:
    (low, high), found, sigma = svd.distortion, SpectrumTable.stored(svd.certificate()), svd.sigma.tolist()
    scaled = f"at least {text_down(low)}" if high is None else f"{text_down(low)} to {text_up(high)}"
    gap = f" The median slope proved is {found.gap_text} times that seen." * math.isfinite(found.gap)
    return paragraphs(
        [
            line(f"{svd.network.name}: f(x) = f(x₀) + UΣv(x), certified ({found.method})", "bold"),
            line(
                f"On {found.where}, v has {svd.lifted_size} entries, is injective, and has ‖v(x)‖ = ‖x − x₀‖."
            ),
            *[line(spectra.ANCHORED)] * svd.anchored,
            line(f"At slack {svd.slack} it scales other distances by {scaled}."),
            line(f"σ runs from {text_up(sigma[0])} down to {text_up(sigma[-1])}.{gap}"),
        ],
        _advice(advise(found.spectrum, tried)),
        first_rows([heading.lower() for heading in spectra.HEADINGS], found.rows),
        [line(spectra.SLOPES)],
        _remarks_on(svd.network, svd.notes),
    )


def of_spectra(found: Spectra) -> RenderableType:
    def row(name: str, slopes: Tensor, seen: Tensor | None) -> list[str]:
        """Each figure is the largest over the anchors."""
        ends = slopes[:, 0], slopes.log().mean(1).exp(), slopes[:, -1]
        gap = math.inf if seen is None else float((slopes / seen).quantile(0.5, interpolation="higher"))
        return [
            name,
            *(text_up(float(end.max()), 4) for end in ends),
            text_up(gap, 3) if math.isfinite(gap) else "",
        ]

    slopes, seen, network = found.slopes, found.sigma_witness, found.gsvds[0][0].network
    rows = [row("0 (the Jacobian)", found.jacobian, None)]
    rows += [row(f"{radius:g}", slopes[:, r], seen[:, r]) for r, radius in enumerate(found.radii.tolist())]
    if found.whole is not None:
        rows.append(row("all pairs", proved_slopes(found.whole)[None], found.whole.sigma_witness[None]))
    return paragraphs(
        [
            line(f"{network.name}: anchored GSVDs around {counted(len(slopes), 'sample')}", "bold"),
            line(
                "Within each radius, a slope from the sample along a column of U is at most σᵢ·√(1 − slack)."
            ),
            line("These are no Lipschitz bounds. The first row is computed, and the others are proved."),
        ],
        [table(("radius", "largest", "geometric mean", "smallest", "median gap"), rows, text_columns=1)],
        [line("Each slope is the largest over the samples. A gap is a proved slope over the one seen.")],
        _remarks_on(network, found.notes),
    )


def of_radii(
    radii: Radii, min_certified: float | None = None, remedy: str = "", tried: Tried = UNRECORDED
) -> RenderableType:
    norm, method, scope = NORM_NAMES[norm_key(radii.norm)], radii.method, Scope.of(radii)
    labels, proved, broken = radii.label.tolist(), radii.radius.tolist(), radii.attack_radius.tolist()
    attacks = [attack_text(distance) if radii.attacked else "not run" for distance in broken]
    correct = sorted(radii.correct.nonzero()[:, 0].tolist(), key=proved.__getitem__)
    rows: list[tuple[str, ...]] = [
        (str(i), method[i], label_text(labels[i], radii.classes), text_down(proved[i]), attacks[i])
        for i in correct
    ]
    headings: tuple[str, ...] = ("Least robust", "route", scope.kept, "radius", "attack")
    if any(reached is not None for reached in radii.reached):
        rows = [
            (*row, reached_text(radii.reached[i], radii.classes))
            for i, row in zip(correct, rows, strict=True)
        ]
        headings += ("reaches",)
    kind = "certified" if radii.certified else "unchecked"
    others = "; the others count as radius 0" * (len(correct) < len(labels))
    accuracy = (
        f"{len(correct)} of {len(labels)} samples are classified correctly{scope.predicted_in}{others}."
    )
    keeping = sum(map(bool, proved)) * radii.certified
    said = {
        accuracy: radii.labelled,
        f"{keeping} of {len(labels)} samples keep their {scope.kept} within their radius.": keeping,
        "The search aimed at eps, so larger radii may be provable.": radii.certified
        and radii.eps is not None,
    }
    return paragraphs(
        [
            line(f"{radii.network.name}: mean {kind} {norm} radius {text_down(radii.mean_radius)}", "bold"),
            *(line(sentence) for sentence, applies in said.items() if applies),
            *map(line, scope.sentences(proved if radii.certified else ())),
        ],
        _advice(advise(brackets_of(radii), tried)) if radii.certified else [],
        first_rows(headings, rows, text_columns=2),
        _remarks_on(radii.network, radii.notes),
        [line(remedy)] * bool(remedy),
        [] if radii.eps is None else _decision(radii, radii.eps, min_certified),
    )


def _decision(radii: Radii, eps: float | Tensor, min_certified: float | None) -> list[Text]:
    counts = ", ".join(f"{n} {status}" for status, n in sorted(Counter(radii.status(eps)).items()))
    at = "each sample's eps" if isinstance(eps, Tensor) else f"eps {eps}"
    doubt = "" if radii.certified else " by auto_LiRPA's unchecked bounds"
    lines = [line(f"At {at}{doubt}: {counts}.", "bold")]
    if min_certified is not None:
        lines.append(verdict_line(f"--min-certified {min_certified}", radii.verdict(eps, min_certified)))
    return lines


def of_answer(answer: Answer) -> RenderableType:
    style = {"proved": "bold green", "refuted": "bold red", "unknown": "bold yellow"}[answer.verdict]
    if answer.violation:
        more = f"Its output there is {values(answer.violation.y)}."
    elif answer.verdict == "proved":
        more = f"The proof has {counted(answer.leaves, 'leaf', 'leaves')}."
    else:
        more = Advice(answer.reason, answer.remedies).remedy
    return paragraphs(
        [
            line(f"{answer.network.name}, {answer.claim.name}: {answer.verdict}", style),
            line(finding(answer)),
            line(more),
        ],
        _remarks_on(answer.network, answer.notes),
    )


def of_ranges(ranges: Ranges, tried: Tried = UNRECORDED) -> RenderableType:
    shown = RangeTable.of(ranges)
    width = f"A proved range is at most {shown.gap_text} as wide as the attained one."
    return paragraphs(
        [line(f"{ranges.network.name}: {shown}", "bold"), *[line(width)] * math.isfinite(ranges.gap)],
        _advice(shown.advice(tried)),
        first_rows(HEADINGS, shown.rows),
        _remarks_on(ranges.network, ranges.notes),
    )


def of_jacobian(
    found: Jacobian, signs: Tensor | None = None, remedy: str = "", tried: Tried = UNRECORDED
) -> RenderableType:
    shown, verdict, decision = derivatives.DerivativeTable.of(found), None, []
    if signs is not None:
        verdict, wanted = found.verdict(signs), required_ends(signs, found.network, found.domain)
        decision = [
            line(shown.worst(wanted)),
            *[line(remedy)] * bool(remedy),
            verdict_line("Monotonicity", verdict),
        ]
    gap = f"Each bound is within {shown.gap_text} of an attained slope, relative to its output's steepest."
    return paragraphs(
        [line(f"{found.network.name}: {shown}", "bold"), *[line(gap)] * math.isfinite(shown.gap)],
        _advice(shown.advice(tried)) if verdict in (None, "not proved") else [],
        first_rows(derivatives.HEADINGS, shown.rows(ROWS_SHOWN), 2, shown.count),
        _remarks_on(found.network, found.notes),
        decision,
    )


def paragraphs(*paragraphs: Sequence[RenderableType]) -> Group:
    """With a blank line between those that are not empty."""
    return Group(*[part for paragraph in paragraphs if paragraph for part in ("", *paragraph)][1:])


def first_rows(
    headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 0, count: int = 0
) -> list[RenderableType]:
    """`count` is how many rows there are, if not all are given."""
    shown: list[RenderableType] = [table(headings, rows[:ROWS_SHOWN], text_columns)] if rows else []
    if (more := max(len(rows), count) - ROWS_SHOWN) > 0:
        shown.append(line(f"… and {more} more (see --json)", "dim"))
    return shown


def _advice(advice: Advice | None) -> list[Text]:
    return [line(advice.problem, "yellow"), line(advice.remedy)] if advice else []


def verdict_line(requirement: str, verdict: str) -> Text:
    return line(f"{requirement}: {verdict}", "green" if verdict == "proved" else "red")


def _remarks_on(network: Network, notes: Sequence[str]) -> list[Text]:
    return remarks([*units(network.mean, network.std), *notes], network.graph.assumptions)


def remarks(notes: Sequence[str], assumptions: Sequence[str]) -> list[Text]:
    return [*map(line, notes), *(line(sentence, "yellow") for sentence in assumed(assumptions))]
