"""The JSON half of a certificate, format version 2. docs/certificates.md describes each field."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from certgsvd.core.rigor.wide import MOST_DIGITS

FORMAT = "certgsvd-certificate"
VERSION = 2

Count = Annotated[int, Field(ge=0, lt=2**53)]
Lookback = Annotated[int, Field(ge=1, lt=2**53)] | None
Size = Annotated[float, Field(ge=0)]
ArithmeticName = Literal["float32", "tf32", "float16", "bfloat16", "real"]
# A decimal number as text, which may lie past float64's range.
DecimalText = Annotated[str, Field(pattern=r"^[0-9]{1,40}(\.[0-9]{1,40})?([eE][+-]?[0-9]{1,9})?$")]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Subject(Record):
    """The model. `mean` and `std` say how to load it; the digest already covers them."""

    name: str
    digest: str
    input_shape: list[Count]
    outputs: Count
    mean: list[float] | None
    std: list[float] | None
    assumptions: list[str]


class BlockFigures(Record):
    """One unit of the block rules. `name`, and `layer` for its main layer among several, are only labels.

    `inputs` are places in the list of blocks, from 1; 0 is the input. `bounds` has its Lipschitz bound, one
    for each operand of a product, or none for a join. `proved` bounds the model up to its output, and
    `witness` is log₁₀ of how much further than the input that output moves for the witness.
    """

    name: str
    layer: str | None = None
    op: str
    inputs: Annotated[list[Count], Field(min_length=1)]
    bounds: list[DecimalText]
    proved: DecimalText | None = None
    witness: Annotated[float, Field(gt=-1e3, lt=1e3)] | None = None


class Figures(Record):
    block_bound: DecimalText
    blocks: list[BlockFigures]


class LipschitzClaim(Record):
    """`digits` is the precision at which the witness proves `lower`: 0 for float64.

    The `norm` is that of both the input and the output. The `figures` are about L2.
    """

    kind: Literal["lipschitz"] = "lipschitz"
    lower: Size
    upper: DecimalText
    digits: Annotated[int, Field(ge=0, le=MOST_DIGITS)] = 0
    figures: Figures | None = None
    norm: Literal["1", "2", "inf"] = "2"


class JacobianClaim(Record):
    """The tensors bracket each partial derivative, with so many `points` that show how closely."""

    kind: Literal["jacobian"] = "jacobian"
    points: Annotated[Count, Field(ge=1)]


class SpectrumClaim(Record):
    """The base of both kinds of GSVD. `objective` is only a label.

    The first `witnesses` columns of U each have a pair of inputs, whose slopes are proved with `digits`.
    """

    slack: Annotated[float, Field(gt=0, lt=1)]
    objective: Literal["largest", "volume"] | None = None
    witnesses: Count = 0
    digits: Annotated[int, Field(ge=0, le=MOST_DIGITS)] = 0


class GSVDClaim(SpectrumClaim):
    """About all pairs of inputs of the domain."""

    kind: Literal["gsvd"] = "gsvd"
    construction: Literal["ellipsoid", "gains"]


class AnchoredGSVDClaim(SpectrumClaim):
    """About the pairs (x, anchor) alone. `parts` is evidence: see `ellipsoids.anchored`."""

    kind: Literal["anchored-gsvd"] = "anchored-gsvd"
    parts: Annotated[int, Field(ge=1, le=64)]


class ProofBatch(Record):
    """Proofs of radii by one route. Their rows are among the tensors."""

    route: Literal[
        "lipschitz", "quadratic-form", "crown", "crown-optimized", "anchored-ellipsoid", "branch-and-bound"
    ]
    lookback: Lookback


class DecisionRule(Record):
    """How outputs become a decision: by the largest, or by whether each exceeds a `threshold`.

    A regression's decision is its outputs at the sample, which holds while each is within `tolerance`.
    """

    task: Literal["classify", "multilabel", "regression"]
    threshold: float | None
    tolerance: Annotated[float, Field(gt=0)] | None = None

    def __str__(self) -> str:
        if self.task == "regression":
            within = repr(self.tolerance).removesuffix(".0")
            return f"no output may move by more than {within} from its value at the sample"
        if self.threshold is None:
            return "the class is the largest output"
        level = repr(self.threshold).removesuffix(".0")
        if self.task == "multilabel":
            return f"each label is 1 where its output exceeds {level}"
        return f"the class is 1 where the output exceeds {level}"


class SampleClaim(Record):
    """A decision is a class or, with several labels, a 0 or 1 for each output, or a regression's outputs.

    `route` is that of one of the sample's proofs, or "none". `reached` is the class of its counterexample.
    `eps` is the radius that was asked about, where each sample had its own.
    """

    label: Count | list[Count] | list[float]
    predicted: Count | list[Count] | list[float]
    radius: Size
    attack_radius: Size | None
    route: str
    reached: Count | None = None
    eps: Annotated[float, Field(gt=0)] | None = None

    @property
    def attacked(self) -> bool:
        """Whether it needs a counterexample. A misclassified sample is its own."""
        return self.attack_radius is not None and self.label == self.predicted


class RadiusClaim(Record):
    """`labelled` says that the labels were given, not predicted. `eps` is the radius that was asked about.

    `classes` are the author's names for the classes, which are not checked.
    """

    kind: Literal["radius"] = "radius"
    norm: Literal["2", "inf"]
    arithmetic: ArithmeticName
    samples: Annotated[list[SampleClaim], Field(min_length=1)]
    proofs: list[ProofBatch]
    rule: DecisionRule | None = None
    labelled: bool | None = None
    eps_only: bool | None = None
    eps: Annotated[float, Field(gt=0)] | None = None
    classes: list[str] | None = None


class TreeClaim(Record):
    """The base of the claims whose only evidence is proof trees, which are among the tensors."""

    arithmetic: ArithmeticName


class PropertyShape(Record):
    """How many boxes and clauses the tensors hold, and the `rows` of each clause. `name` is only a label."""

    name: str
    boxes: Annotated[Count, Field(ge=1)]
    clauses: Annotated[Count, Field(ge=1)]
    rows: Annotated[Count, Field(ge=1)]


class PropertyClaim(PropertyShape, TreeClaim):
    """No clause holds. With `on_logits`, the trees are about the graph before its last softmax."""

    kind: Literal["property"] = "property"
    on_logits: bool


class RefutationClaim(PropertyShape):
    """That `clause` holds at a stored input: for the graph or, if `executed`, as the original model runs."""

    kind: Literal["refutation"] = "refutation"
    clause: Count
    executed: bool


class RangeClaim(TreeClaim):
    """Each output lies between its `low` and `high`, where None claims nothing.

    The attained values are the outputs at some of the stored inputs, of which there are `points`.
    """

    kind: Literal["range"] = "range"
    low: list[float | None]
    high: list[float | None]
    attained_low: list[float]
    attained_high: list[float]
    points: Annotated[Count, Field(ge=1)]


Claim = (
    LipschitzClaim
    | GSVDClaim
    | AnchoredGSVDClaim
    | RadiusClaim
    | PropertyClaim
    | RefutationClaim
    | RangeClaim
    | JacobianClaim
)


class Document(Record):
    """From `sections` to `centred` it is evidence. `notes` are the author's, and are not checked."""

    format: Literal["certgsvd-certificate"] = "certgsvd-certificate"
    version: Literal[2] = 2
    written_by: str
    model: Subject
    within: Annotated[float, Field(gt=0)] | None
    claim: Annotated[Claim, Field(discriminator="kind")]
    sections: list[Annotated[list[Count], Field(min_length=3, max_length=3)]] = []
    lookback: Lookback = None
    matrices: list[Count] = []
    readouts: list[Count] = []
    pins: bool = False
    centred: list[Count] = []
    notes: list[str] = []
    seal: str
