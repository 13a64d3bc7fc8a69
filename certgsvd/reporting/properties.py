"""A property and its verdict in words, and as the result file of VNN-COMP."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from certgsvd.analyses.prove.result import Answer
from certgsvd.core.certificate.schema import PropertyClaim, RefutationClaim
from certgsvd.core.trees.obligations import Clauses
from certgsvd.reporting.scope import ARITHMETIC_NAMES
from certgsvd.reporting.text import NAME_SHOWN, clipped, percent

TERMS_SHOWN, CLAUSE_SHOWN, VALUES_SHOWN = 6, 200, 10


def holds(boxes: int, clauses: int, arithmetic: str) -> str:
    unsafe = "its unsafe case" if clauses == 1 else f"any of its {clauses:,} unsafe cases"
    where = "its box" if boxes == 1 else f"its {boxes:,} boxes"
    return f"No input of {where} meets {unsafe}, in {ARITHMETIC_NAMES[arithmetic]}."


def stored_verdict(claim: PropertyClaim | RefutationClaim) -> str:
    name = f"The property that its author calls {clipped(claim.name, NAME_SHOWN)}"
    if isinstance(claim, PropertyClaim):
        return f"{name} is proved. {holds(claim.boxes, claim.clauses, claim.arithmetic)}"
    how = "as the original model runs" if claim.executed else "in float64"
    return f"{name} is refuted. A stored input meets its unsafe case {claim.clause}, {how}."


def finding(answer: Answer) -> str:
    """What the verdict means, in a sentence or two."""
    claim = answer.claim
    if answer.violation:
        case = clause_text(claim.clauses, answer.violation.clause)
        return f"The original model meets the unsafe case {case} at the input {values(answer.violation.x)}."
    if answer.verdict == "proved":
        return holds(len(claim.low), len(claim.clauses), answer.arithmetic)
    return f"{percent(min(int(1000 * answer.share), 999), 1000)} of it is proved. {answer.reason}"


def values(tensor: Tensor) -> str:
    shown = [f"{value:.9g}" for value in tensor.flatten()[:VALUES_SHOWN].tolist()]
    return f"[{', '.join(shown)}{f', … of {tensor.numel():,}' * (tensor.numel() > VALUES_SHOWN)}]"


def clause_text(clauses: Clauses, number: int) -> str:
    """Its rows in VNN-LIB's names, with six digits."""
    rows = []
    for row, limit in enumerate(clauses.limits[number].tolist()):
        terms = list(_terms("Y", clauses.outputs[number, row]))
        terms += [] if clauses.inputs is None else _terms("X", clauses.inputs[number, row])
        if terms:
            rows.append(_inequality(terms, limit))
    return clipped(" and ".join(rows), CLAUSE_SHOWN) or "always"


def _terms(letter: str, coefficients: Tensor) -> Iterator[tuple[float, str]]:
    for place in coefficients.nonzero()[: TERMS_SHOWN + 1, 0].tolist():
        yield float(coefficients[place]), f"{letter}_{place}"


def _inequality(terms: Sequence[tuple[float, str]], limit: float) -> str:
    """With each term on the side where its coefficient is positive."""
    left, right = (
        [f"{abs(c):.6g}·{name}".removeprefix("1·") for c, name in terms[:TERMS_SHOWN] if sign * c > 0]
        for sign in (1, -1)
    )
    more = " + …" * (len(terms) > TERMS_SHOWN)
    if not left:
        return f"{' + '.join(right)}{more} ≥ {0.0 - limit:.6g}"
    constant = [f"{limit + 0.0:.6g}"] * bool(limit or not right)
    return f"{' + '.join(left)}{more} ≤ {' + '.join(right + constant)}".replace("+ -", "− ")


def competition_result(answer: Answer) -> str:
    """ "sat" means that the unsafe case can be met, and is followed by each variable's value."""
    if answer.violation is None:
        return "unsat\n" if answer.verdict == "proved" else "timeout\n" if answer.timed_out else "unknown\n"
    pairs = [
        f"({letter}_{place} {value!r})"
        for letter, tensor in (("X", answer.violation.x), ("Y", answer.violation.y))
        for place, value in enumerate(tensor.flatten().tolist())
    ]
    return "sat\n(" + "\n ".join(pairs) + ")\n"
