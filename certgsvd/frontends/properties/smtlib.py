"""The syntax that VNN-LIB takes from SMT-LIB: nested lists, and the linear terms and formulas in them."""

import itertools
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from certgsvd.core.errors import InputError
from certgsvd.frontends.properties.formulas import (
    RELATIONS,
    Formula,
    Linear,
    compared,
    joined,
    negation,
    total,
)

MAX_DEPTH = 100

_COMMENT = re.compile(r";[^\n]*")
# VNN-LIB 2's indices and shapes, where they have spaces. They are joined to the word before them.
_INDICES = re.compile(r" \[[\d,\s]*+\]|\[[\d,]*+\s[\d,\s]*+\]")
_DECIMAL = re.compile(r"[-+]?(\d{1,1100}(\.\d{0,1100})?|\.\d{1,1100})([eE][-+]?\d{1,3})?", re.ASCII)
_RELATIONS = {relation: relation for relation in RELATIONS} | {"==": "=", "distinct": "!="}

Term = Any  # a word, or a list of terms


def parse(text: str) -> list[Term]:
    if "\0" in text:
        raise InputError("it is UTF-16 or binary; save it as UTF-8 text")
    text = _COMMENT.sub("", text)
    if "[" in text:
        text = _INDICES.sub(lambda found: "".join(found[0].split()) + "\n" * found[0].count("\n"), text)
    current: list[Term] = []
    enclosing: list[list[Term]] = []
    for token in text.replace("(", " ( ").replace(")", " ) ").split():
        if token == "(":
            enclosing.append(current)
            current = []
            if len(enclosing) >= MAX_DEPTH:
                raise InputError(f"its parentheses are nested more than {MAX_DEPTH} deep")
        elif token != ")":
            current.append(token)
        elif enclosing:
            enclosing[-1].append(current)
            current = enclosing.pop()
        else:
            raise InputError(f"line {_first_unopened(text)} closes a parenthesis that is not open")
    if enclosing:
        raise InputError("a parenthesis is never closed; the file may be truncated")
    return current


def _first_unopened(text: str) -> int:
    marks = list(re.finditer(r"[()]", text))
    depths = itertools.accumulate(1 if mark[0] == "(" else -1 for mark in marks)
    mark = next(mark for mark, depth in zip(marks, depths, strict=True) if depth < 0)
    return text.count("\n", 0, mark.start()) + 1


def shown(term: Term) -> str:
    text = term if isinstance(term, str) else f"({' '.join(map(shown, term[:20]))})"
    return text if len(text) <= 80 else f"{text[:77]}..."


class Reader:
    """Turns terms into formulas. `variable` gives a word's number, or None if it names no variable."""

    def __init__(self, variable: Callable[[str], int | None]) -> None:
        self._variable = variable
        self._words: dict[str, Linear] = {}

    def formula(self, term: Term, holds: bool = True) -> Formula:
        """That the term holds, or else that it does not."""
        head, *parts = term if type(term) is list and term else [None]
        if head in ("and", "or") and parts:
            return joined([self.formula(part, holds) for part in parts], conjunction=(head == "and") == holds)
        if head == "not" and len(parts) == 1:
            return self.formula(parts[0], not holds)
        if head == "=>" and len(parts) > 1:
            return self.formula(["or", *(["not", part] for part in parts[:-1]), parts[-1]], holds)
        return self.atom(term, holds)

    def atom(self, term: Term, holds: bool) -> Formula:
        if term in ("true", "false"):
            return joined([], conjunction=(term == "true") == holds)
        named = type(term) is list and len(term) > 2 and type(term[0]) is str
        if not named or (relation := _RELATIONS.get(term[0])) is None:
            raise InputError(
                f"{shown(term)} is not understood; a condition compares linear terms, "
                "or joins conditions with 'and', 'or' and 'not'"
            )
        if len(term) == 3:
            formula = compared(self._linear(term[1]), relation, self._linear(term[2]))
        else:
            sides = [self._linear(side) for side in term[1:]]
            pairs = itertools.combinations(sides, 2) if relation == "!=" else itertools.pairwise(sides)
            formula = joined([compared(left, relation, right) for left, right in pairs], conjunction=True)
        return formula if holds else negation(formula)

    def _linear(self, term: Term) -> Linear:
        if type(term) is str:
            return self._words.get(term) or self._words.setdefault(term, self._word(term))
        head, parts = term[0] if term else None, [self._linear(part) for part in term[1:]]
        if head == "+" and parts:
            return total(parts)
        if head == "-" and parts:
            subtracted = total(parts[1:] or parts).times(Fraction(-1))
            return total([parts[0], subtracted]) if len(parts) > 1 else subtracted
        if head in ("*", "/") and len(parts) > 1:
            product, *factors = sorted(parts, key=lambda part: not part.terms) if head == "*" else parts
            if any(factor.terms for factor in factors):
                raise InputError(f"{shown(term)} is not linear; only multiply or divide by numbers")
            for factor in factors:
                if head == "/" and not factor.constant:
                    raise InputError(f"{shown(term)} divides by 0")
                product = product.times(factor.constant if head == "*" else 1 / Fraction(factor.constant))
            return product
        raise InputError(f"{shown(term)} is not understood; a term is made with +, -, * and /")

    def _word(self, word: str) -> Linear:
        if _DECIMAL.fullmatch(word):
            return Linear({}, Decimal(word))
        if (variable := self._variable(word)) is None:
            raise InputError(f"{shown(word)} is neither a number nor one of the model's inputs and outputs")
        return Linear.of(variable)
