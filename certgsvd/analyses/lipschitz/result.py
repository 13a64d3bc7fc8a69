"""What `certgsvd.lipschitz` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from certgsvd.analyses.lipschitz.formula import Block, Formula
from certgsvd.analyses.lipschitz.growth import Layer, growth
from certgsvd.calls import public
from certgsvd.core.certificate.file import Certificate
from certgsvd.core.certificate.schema import Figures, LipschitzClaim
from certgsvd.core.claims.trees import tree_tensors
from certgsvd.core.ellipsoids.check import Proof
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.lipschitz.figures import BLOCK_ROUNDING, ROUNDING
from certgsvd.core.lipschitz.witness import proved_slope
from certgsvd.core.rigor.scalar import UpperBound, text_up
from certgsvd.core.trees.check import Tree, leaf_count
from certgsvd.display import Displayed
from certgsvd.options import Verdict, norm_key
from certgsvd.search.witness.digits import Witness
from certgsvd.storage.certificates import Certifiable
from certgsvd.storage.contents import new_certificate

if TYPE_CHECKING:
    import sympy

# A stored claim is weaker than what was proved, so that other machines prove it too.
LOWER_SLACK = 2.0**-8


@dataclass(frozen=True, eq=False, repr=False)
class LipschitzBound(Displayed, Certifiable):
    """lower ≤ sup ‖f(x) − f(x′)‖/‖x − x′‖ ≤ upper, over the domain, for the real-valued function f.

    Both lengths are in the `norm`. `proof`, the blocks and the constants of outputs and margins are about L2,
    on the whole domain. `tree` is how the domain was split, if that proved more.
    """

    network: Network
    domain: Domain
    norm: float
    exact_upper: UpperBound
    proof: Proof
    tree: Tree | None
    method: str
    block_bound: UpperBound
    block_formula: Formula
    witness: Witness
    figures: Figures
    notes: tuple[str, ...] = ()

    @property
    def leaves(self) -> int:
        """Into how many pieces the domain was split, or 0 if the bound rests on no tree."""
        return 0 if self.tree is None else leaf_count(self.tree)

    @property
    def output_constants(self) -> Tensor:
        """An L2 Lipschitz bound for each output, as (outputs,)."""
        return self.proof.ellipsoid.output_constants().clamp(
            max=self.upper if self.norm == 2 else float(self.proof.upper)
        )

    @property
    def margin_constants(self) -> Tensor:
        """An L2 Lipschitz bound for each difference of two outputs, as (outputs, outputs)."""
        return self.proof.ellipsoid.margin_constants()

    @property
    def upper(self) -> float:
        """Infinity past float64's range: see `upper_log10`."""
        return float(self.exact_upper)

    @property
    def upper_log10(self) -> float:
        return self.exact_upper.log10

    @property
    def lower(self) -> float:
        return self.witness.slope

    @public
    def verdict(self, limit: float) -> Verdict:
        """Whether the constant is at most `limit`. It is refuted where the witness is steeper."""
        if self.upper <= limit:
            return "proved"
        return "refuted" if self.lower > limit else "not proved"

    @property
    def formula(self) -> "sympy.Expr":
        """The block bound, over the `symbol` of each block and the symbols of `definitions`."""
        return self.block_formula.expression

    @property
    def definitions(self) -> "dict[sympy.Symbol, sympy.Expr]":
        return self.block_formula.definitions

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.block_formula.blocks

    @property
    def assumptions(self) -> tuple[str, ...]:
        return self.network.graph.assumptions

    def growth(self) -> list[Layer]:
        return growth(self.figures.blocks)

    def certificate(self) -> Certificate:
        slack = UpperBound.of(1 + ROUNDING + BLOCK_ROUNDING * len(self.blocks))
        witness = self.witness
        # float64 is much the quickest to check, and often leaves most of the slack unused.
        plain = proved_slope(self.network.graph, self.domain, witness.first, witness.second, 0, self.norm)
        claim = LipschitzClaim(
            lower=self.lower * (1 - LOWER_SLACK),
            upper=text_up((self.exact_upper * slack).value, 12),
            digits=0 if plain >= self.lower * (1 - LOWER_SLACK / 8) else witness.digits,
            figures=self.figures if self.norm == 2 else None,
            norm=norm_key(self.norm),
        )
        tensors = {"witness": witness.pair} | tree_tensors([self.tree] if self.tree else [])
        return new_certificate(self.network, self.domain, claim, tensors, self.proof.evidence, self.notes)
