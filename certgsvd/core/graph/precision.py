"""What is assumed of a runtime in each arithmetic (lemmas `float32-execution` and `coarser-execution`)."""

import math
from dataclasses import dataclass

from certgsvd.core.options import Arithmetic
from certgsvd.core.rigor.rounding import FLOAT32_UNIT, gamma

# What a float32 exp, tanh, sigmoid and erf may be off by: 256 units, where they reach about 4.
CURVE_ERROR = 2.0**-16
# Tensor cores add in float32, but truncate.
TENSOR_CORE_UNIT = 2.0**-22
# A 16-bit product that is split along its sum stores a partial sum at most once for this many terms.
SPLIT_TERMS = 32


@dataclass(frozen=True)
class Precision:
    """The errors of one kind of runtime.

    `unit` is the relative error of storing a number, and `sum_unit` that of one step of a sum.
    `operand_unit` is that of the further rounding of a product's two factors, as in TF32. `subnormal` is the
    absolute error of storing a small number; it is 0 for a type with the range of float32.
    """

    unit: float
    sum_unit: float
    operand_unit: float = 0.0
    subnormal: float = 0.0

    @property
    def is_half(self) -> bool:
        return self.unit > FLOAT32_UNIT

    @property
    def curve_error(self) -> float:
        return max(CURVE_ERROR, 8 * self.unit)

    def relative(self, roundings: int) -> float:
        """The relative error after that many entrywise operations."""
        return gamma(roundings, self.unit)

    def in_sum(self, terms: int, roundings: int) -> float:
        """The relative error of each term of a sum of products, if it is also rounded that often outside."""
        stored = roundings + math.ceil(terms / SPLIT_TERMS) if self.is_half else 0
        return gamma(1, (terms + roundings) * self.sum_unit + stored * self.unit + 2 * self.operand_unit)


PRECISIONS = {
    Arithmetic.FLOAT32: Precision(FLOAT32_UNIT, FLOAT32_UNIT),
    Arithmetic.TF32: Precision(FLOAT32_UNIT, TENSOR_CORE_UNIT, operand_unit=2.0**-10),
    Arithmetic.FLOAT16: Precision(2.0**-11, TENSOR_CORE_UNIT, subnormal=2.0**-25),
    Arithmetic.BFLOAT16: Precision(2.0**-8, TENSOR_CORE_UNIT),
}
