"""The JSON half of a certificate, format version 2. docs/certificates.md describes each field."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = "certgsvd-certificate"
VERSION = 2

Count = Annotated[int, Field(ge=0, lt=2**53)]
Lookback = Annotated[int, Field(ge=1, lt=2**53)] | None
Size = Annotated[float, Field(ge=0)]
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


class LipschitzClaim(Record):
    kind: Literal["lipschitz"] = "lipschitz"
    lower: Size
    upper: DecimalText


class GSVDClaim(Record):
    kind: Literal["gsvd"] = "gsvd"
    construction: Literal["ellipsoid", "gains"]
    slack: Annotated[float, Field(gt=0, lt=1)]


class ProofBatch(Record):
    """Proofs of radii by one route. Their rows are among the tensors."""

    route: Literal["lipschitz", "crown", "crown-optimized", "anchored-ellipsoid"]
    lookback: Lookback


class DecisionRule(Record):
    """How outputs become a decision: by the largest, or by whether each exceeds a `threshold`."""

    task: Literal["classify", "multilabel"]
    threshold: float | None

    def __str__(self) -> str:
        if self.threshold is None:
            return "the class is the largest output"
        level = repr(self.threshold).removesuffix(".0")
        if self.task == "multilabel":
            return f"each label is 1 where its output exceeds {level}"
        return f"the class is 1 where the output exceeds {level}"


class SampleClaim(Record):
    """A decision is a class or, with several labels, a 0 or 1 for each output.

    `route` is that of one of the sample's proofs, or "none".
    """

    label: Count | list[Count]
    predicted: Count | list[Count]
    radius: Size
    attack_radius: Size | None
    route: str


class RadiusClaim(Record):
    """`labelled` says that the labels were given, not predicted. Release 0.2.0 left the last three out."""

    kind: Literal["radius"] = "radius"
    norm: Literal["2", "inf"]
    arithmetic: Literal["float32", "tf32", "float16", "bfloat16", "real"]
    samples: Annotated[list[SampleClaim], Field(min_length=1)]
    proofs: list[ProofBatch]
    rule: DecisionRule | None = None
    labelled: bool | None = None
    eps_only: bool | None = None


Claim = LipschitzClaim | GSVDClaim | RadiusClaim


class Document(Record):
    """`details` illustrate the claim in reports. They are not proved again."""

    format: Literal["certgsvd-certificate"] = "certgsvd-certificate"
    version: Literal[2] = 2
    written_by: str
    model: Subject
    within: Annotated[float, Field(gt=0)] | None
    claim: Annotated[Claim, Field(discriminator="kind")]
    sections: list[Annotated[list[Count], Field(min_length=3, max_length=3)]]
    lookback: Lookback
    details: dict[str, Any]
    seal: str
