"""Einstein summation, as rearrangements around one matrix product for each further operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from certgsvd.core.graph.execution import FROM_THE_LEFT
from certgsvd.frontends import layers, moves
from certgsvd.frontends.builder import Builder, Value

# Names for the axes that "..." stands for, from the right. No equation uses digits.
ELLIPSIS_LETTERS = "9876543210"


@dataclass(frozen=True)
class _Term:
    value: Value | Tensor
    letters: str

    @property
    def lengths(self) -> dict[str, int]:
        return dict(zip(self.letters, self.value.shape, strict=True))


def einsum(builder: Builder, equation: str, operands: Sequence[Value | Tensor]) -> Value:
    """The equation is NumPy's and torch's."""
    sides, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_term(builder, side, x) for side, x in zip(sides.split(","), operands, strict=True)]
    letters = "".join(term.letters for term in terms)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in letters if c.isalpha() and letters.count(c) == 1))
    wanted = wanted.replace("...", "".join(c for c in ELLIPSIS_LETTERS if c in letters))
    if len(terms) > 2:
        builder.assume(f"{builder.layer}: {FROM_THE_LEFT}")
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        result = _product(
            builder, result, term, wanted + "".join(later.letters for later in terms[position:])
        )
    result = _summed(builder, result, wanted)
    return moves.as_value(builder, _arranged(builder, result, list(wanted), result.lengths))


def _term(builder: Builder, side: str, x: Value | Tensor) -> _Term:
    hidden = len(x.shape) - len(side.replace("...", ""))
    letters = side.replace("...", ELLIPSIS_LETTERS[len(ELLIPSIS_LETTERS) - hidden :])
    if len(set(letters)) != len(letters) or len(letters) != len(x.shape):
        builder.refuse(
            f"'{side}' repeats a letter or does not fit {tuple(x.shape)}; take diagonals before it"
        )
    return _Term(x, letters)


def _summed(builder: Builder, term: _Term, kept: str) -> _Term:
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in kept]
    if not axes:
        return term
    total = layers.reduce_sum(builder, moves.as_value(builder, term.value), axes, keepdim=False)
    return _Term(total, "".join(letter for letter in term.letters if letter in kept))


def _arranged(
    builder: Builder, term: _Term, groups: Sequence[str], lengths: dict[str, int]
) -> Value | Tensor:
    """The term with one axis for each group of letters. A letter that it lacks has length 1."""
    own = ["".join(letter for letter in group if letter in term.letters) for group in groups]
    order = [term.letters.index(letter) for letter in "".join(own)]
    shape = [math.prod(lengths[letter] for letter in group) for group in own]

    def move(x: Tensor) -> Tensor:
        return x.expand([lengths[letter] for letter in term.letters]).permute(order).reshape(shape)

    x = term.value
    return move(x) if isinstance(x, Tensor) else moves.rearrange(builder, x, move)


def _product(builder: Builder, a: _Term, b: _Term, kept: str) -> _Term:
    a, b = _summed(builder, a, kept + b.letters), _summed(builder, b, kept + a.letters)
    lengths = {c: max(a.lengths.get(c, 1), b.lengths.get(c, 1)) for c in a.letters + b.letters}
    inner = "".join(letter for letter in lengths if letter not in kept)
    outer = "".join(letter for letter in dict.fromkeys(kept) if letter in lengths)
    # The operand that owns the last axis goes on the right, so that attention needs no move in between.
    if isinstance(a.value, Tensor) or (not isinstance(b.value, Tensor) and outer[-1:] not in b.letters):
        a, b = b, a
    if not inner:
        left, right = (_arranged(builder, term, list(outer), lengths) for term in (a, b))
        x = moves.as_value(builder, left)
        return _Term(
            builder.affine(x, scale=right) if isinstance(right, Tensor) else builder.multiply(x, right), outer
        )
    shared = "".join(letter for letter in outer if letter in a.letters and letter in b.letters)
    rows, columns = ("".join(c for c in outer if c not in other.letters) for other in (b, a))
    x = moves.as_value(builder, _arranged(builder, a, [*shared, rows, inner], lengths))
    product = matmul(builder, x, _arranged(builder, b, [*shared, inner, columns], lengths))
    letters = shared + rows + columns
    return _Term(builder.reshape(product, [lengths[letter] for letter in letters]), letters)


def matmul(builder: Builder, a: Value | Tensor, b: Value | Tensor) -> Value:
    """NumPy's and torch's matrix product, with vectors and leading axes, of computed or constant tensors."""
    left = a if len(a.shape) > 1 else _reshaped(builder, a, (1, *a.shape))
    right = b if len(b.shape) > 1 else _reshaped(builder, b, (*b.shape, 1))
    if isinstance(right, Tensor) and math.prod(right.shape[:-2]) == 1:
        product = builder.dense(moves.as_value(builder, left), right.reshape(right.shape[-2:]).T)
    elif isinstance(left, Tensor) and math.prod(left.shape[:-2]) == 1:
        product = builder.dense(moves.as_value(builder, right), left.reshape(left.shape[-2:]), axis=-2)
    else:
        product = builder.matmul(moves.as_value(builder, left), moves.as_value(builder, right))
    shape = [*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), *a.shape[-2:-1]]
    return builder.reshape(product, [*shape, *b.shape[1:][-1:]])


def _reshaped(builder: Builder, x: Value | Tensor, shape: Sequence[int]) -> Value | Tensor:
    return x.reshape(shape) if isinstance(x, Tensor) else builder.reshape(x, shape)
