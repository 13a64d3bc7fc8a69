"""Results for a person at a terminal."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from certgsvd.bounds.result import LipschitzBound
from certgsvd.decomposition.certified import GSVD
from certgsvd.reporting.text import printable
from certgsvd.rigor.scalar import text_down, text_up
from certgsvd.robustness.result import Radii

ROWS_SHOWN = 10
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


def of_bound(bound: LipschitzBound, limit: float | None = None) -> RenderableType:
    lower, upper, where = text_down(bound.lower), bound.exact_upper, bound.domain.description
    costly = sorted((block for block in bound.blocks if block.bound != 1), key=lambda block: -block.decades)
    rows = [(block.name, block.op, str(block.exact_bound), f"{block.decades:+.2f}") for block in costly]
    formula = textwrap.shorten(str(bound.block_formula), FORMULA_SHOWN, placeholder=" … (see --json)")
    parts: list[RenderableType] = [
        line(f"{bound.network.name}: {lower} ≤ L2 Lipschitz constant ≤ {upper}", "bold"),
        line(f"On {where}, the output moves at most {upper} times as far as the input ({bound.method})."),
        line(f"A stored pair of inputs moves it {lower} times as far."),
        "",
        line(f"Block rules give {bound.block_bound} = {formula}"),
        table(("Costliest blocks", "op", "bound", "decades"), rows[:ROWS_SHOWN], text_columns=2),
        *map(line, bound.notes),
        *_assumptions(bound.assumptions),
    ]
    if limit is not None:
        parts += ["", _verdict(f"--max {limit}", bound.verdict(limit))]
    return Group(*parts)


def of_gsvd(svd: GSVD) -> RenderableType:
    low, high = svd.distortion
    sigma, lifted = svd.sigma.tolist(), len(svd.sigma) + math.prod(svd.anchor.shape)
    rows = [
        (str(rank + 1), text_up(value), str(int(svd.U[:, rank].abs().argmax())))
        for rank, value in enumerate(sigma[:ROWS_SHOWN])
    ]
    return Group(
        line(
            f"{svd.network.name}: f(x) = f(x₀) + UΣv(x), certified ({svd.construction} construction)", "bold"
        ),
        line(
            f"On {svd.domain.description}, v has {lifted} entries, is injective, and has ‖v(x)‖ = ‖x − x₀‖."
        ),
        line(f"At slack {svd.slack} it scales other distances by {text_down(low)} to {text_up(high)}."),
        "",
        table(("i", "σ", "mostly output"), rows),
        *(
            [line(f"… and {len(sigma) - ROWS_SHOWN} more, down to {text_up(sigma[-1])}")]
            * (len(sigma) > ROWS_SHOWN)
        ),
        *map(line, svd.notes),
        *_assumptions(svd.network.graph.assumptions),
    )


def of_radii(radii: Radii, min_certified: float | None = None) -> RenderableType:
    norm, count, method = "L2" if radii.norm == 2 else "L∞", len(radii.radius), radii.method
    correct = (radii.label == radii.predicted).nonzero()[:, 0]
    rows = [
        (
            str(i),
            method[i],
            str(int(radii.label[i])),
            text_down(float(radii.radius[i])),
            _distance(float(radii.attack_radius[i])),
        )
        for i in correct[radii.radius[correct].argsort(stable=True)][:ROWS_SHOWN].tolist()
    ]
    kind = "certified" if radii.certified else "uncertified"
    covers = "exact and float32 arithmetic" if radii.arithmetic == "float32" else "exact arithmetic only"
    parts: list[RenderableType] = [
        line(f"{radii.network.name}: mean {kind} {norm} radius {text_down(radii.mean_radius)}", "bold"),
        line(f"{len(correct)} of {count} samples are classified correctly; the others count as radius 0."),
        line(f"Each keeps its class within its radius, on {radii.domain.description}, in {covers}."),
        "",
        table(("Least robust", "route", "label", "radius", "attack"), rows, text_columns=2),
        *map(line, radii.notes),
        *_assumptions(radii.network.graph.assumptions),
    ]
    if radii.eps is not None:
        counts = ", ".join(f"{n} {status}" for status, n in sorted(Counter(radii.status(radii.eps)).items()))
        parts += ["", line(f"At eps {radii.eps}: {counts}.", "bold")]
        if min_certified is not None:
            parts.append(
                _verdict(f"--min-certified {min_certified}", radii.verdict(radii.eps, min_certified))
            )
    return Group(*parts)


def _distance(distance: float) -> str:
    return text_up(distance) if math.isfinite(distance) else "none found"


def _verdict(requirement: str, verdict: str) -> Text:
    return line(f"{requirement}: {verdict}", "green" if verdict == "proved" else "red")


def _assumptions(sentences: Sequence[str]) -> list[Text]:
    return [line(f"Assumed: {sentence}", "yellow") for sentence in sentences]
