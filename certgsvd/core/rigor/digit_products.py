"""The exact sums of products of two numbers' digits, place by place (lemma `wide-arithmetic`).

For digits a and b, lowest first, the sum at place p is Σ multiply(a[i], b[j]) over i + j = p. Each function
yields these sums in int64, from the place `first` up.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Bilinear = Callable[[Tensor, Tensor], Tensor]


def entrywise_sums(a: Sequence[Tensor], b: Sequence[Tensor], first: int) -> Iterator[Tensor]:
    """For `torch.mul`, whose sums are so short that float64 holds a whole place."""
    left, right = ([digit.double() for digit in digits] for digits in (a, b))
    for place in range(first, len(a) + len(b) - 1):
        pairs = [(left[place - j], factor) for j, factor in enumerate(right) if 0 <= place - j < len(a)]
        total = torch.mul(*pairs.pop())
        for pair in pairs:
            total.addcmul_(*pair)
        yield total.long()


def bilinear_sums(
    multiply: Bilinear, a: Sequence[Tensor], b: Sequence[Tensor], first: int, karatsuba: bool
) -> Iterator[Tensor]:
    """With `karatsuba`, two digits by two take three products. Sums of two digits must multiply exactly."""
    sums: dict[int, Tensor] = {}

    def add(place: int, part: Tensor) -> None:
        sums[place] = sums[place].add_(part.long()) if place in sums else part.long()

    factors = [(right, functools.reduce(torch.add, right.values())) for right in _in_twos(b)]
    for left in _in_twos(a):
        for right, right_sum in factors:
            i, j = min(left), min(right)
            if karatsuba and len(left) == len(right) == 2 and i + j >= first:
                low, high = multiply(left[i], right[j]), multiply(left[i + 1], right[j + 1])
                add(i + j, low)
                add(i + j + 1, multiply(left[i] + left[i + 1], right_sum).sub_(low).sub_(high))
                add(i + j + 2, high)
                continue
            for i, j in itertools.product(left, right):
                if i + j >= first:
                    add(i + j, multiply(left[i], right[j]))
        # Higher digits of a add nothing to these places, so their memory can go.
        yield from (sums.pop(place) for place in sorted(sums) if place <= max(left))
    yield from (sums.pop(place) for place in sorted(sums))


def _in_twos(digits: Sequence[Tensor]) -> Iterator[dict[int, Tensor]]:
    """The digits by place, in float64. The lowest is alone if any is, as a weight's is mostly 0."""
    for start in range(-(len(digits) % 2), len(digits), 2):
        yield {place: digits[place].double() for place in (start, start + 1) if place >= 0}
