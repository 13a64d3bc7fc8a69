"""What can be required of a model. No limit may be NaN, or one that every model meets."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AllowInfNan,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    Strict,
    ValidationError,
)

from certgsvd.core.errors import InputError
from certgsvd.core.options import Arithmetic, Task
from certgsvd.frontends.properties import Property
from certgsvd.options import DEFAULT_SLACK, norm_key
from certgsvd.reporting.claims import NORM_NAMES

BACKSLASHES = "write a path with forward slashes, since TOML reads a backslash as an escape"


def _plain(text: str) -> str:
    if min(text) < " ":
        raise ValueError(f"it holds a control character; {BACKSLASHES}")
    return text


Positive = Annotated[float, Field(gt=0)]
Tolerance = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_plain)]
NORM_KEY = BeforeValidator(lambda n: norm_key(n) if n in (1, 2, math.inf) and not isinstance(n, bool) else n)
Norm = Annotated[Literal["2", "inf"], NORM_KEY]
Indices = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
# Strict validation would take only the members themselves, not their names.
ArithmeticName = Annotated[Arithmetic, Strict(False)]
TaskName = Annotated[Task, Strict(False)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class OnConstant(Table):
    """With `timeout`, no effort limits the splitting."""

    norm: Annotated[Literal["1", "2", "inf"], NORM_KEY] = "2"
    timeout: Positive | None = None

    @property
    def terms(self) -> str:
        return f" ({NORM_NAMES[self.norm]})" * (self.norm != "2")


class MaxLipschitz(OnConstant):
    max_lipschitz: Annotated[float, Field(ge=0)]

    def __str__(self) -> str:
        return f"max_lipschitz = {self.max_lipschitz}{self.terms}"


class LipschitzBaseline(OnConstant):
    lipschitz_baseline: Text
    tolerance: Tolerance = 0.0

    def __str__(self) -> str:
        return f"lipschitz_baseline = {self.lipschitz_baseline}, tolerance {self.tolerance}{self.terms}"


class MaxSigma(Table):
    """Some GSVD over all pairs of the domain has its σ numbered `index`, from 1, at most that."""

    max_sigma: Positive
    index: Annotated[int, Field(ge=1)] = 1
    slack: Annotated[float, Field(ge=1e-12, le=1 - 1e-6)] = DEFAULT_SLACK

    def __str__(self) -> str:
        return f"max_sigma = {self.max_sigma} at index {self.index} (slack {self.slack})"


class OnRadii(Table):
    """With `ignore_labels`, the prediction is the label. What is None follows the model."""

    norm: Norm = "2"
    arithmetic: ArithmeticName | None = None
    task: TaskName | None = None
    threshold: float | None = None
    output_tolerance: Positive | None = None
    ignore_labels: bool = False

    @property
    def terms(self) -> str:
        given = {
            f"{self.arithmetic} arithmetic": self.arithmetic,
            f"{self.task}": self.task,
            f"threshold {self.threshold}": self.threshold is not None,
            f"output tolerance {self.output_tolerance}": self.output_tolerance,
            "labels ignored": self.ignore_labels,
        }
        return f"({', '.join([NORM_NAMES[self.norm], *filter(given.get, given)])})"


class MinCertified(OnRadii):
    min_certified: Annotated[float, Field(gt=0, le=1)]
    eps: Positive

    def __str__(self) -> str:
        return f"min_certified = {self.min_certified} at eps {self.eps} {self.terms}"


class MinRadius(OnRadii):
    min_radius: Positive

    def __str__(self) -> str:
        return f"min_radius = {self.min_radius} {self.terms}"


class MinMeanRadius(OnRadii):
    min_mean_radius: Positive

    def __str__(self) -> str:
        return f"min_mean_radius = {self.min_mean_radius} {self.terms}"


class RadiusBaseline(OnRadii):
    """Compares the mean radius or, with `eps`, the certified accuracy."""

    radius_baseline: Text
    tolerance: Tolerance = 0.0
    eps: Positive | None = None

    def __str__(self) -> str:
        at = f" at eps {self.eps}" if self.eps else ""
        return f"radius_baseline = {self.radius_baseline}{at}, tolerance {self.tolerance} {self.terms}"


class HoldsProperty(Table):
    """`property` is a VNN-LIB file or, from Python, a property. With `timeout`, no effort limits the work."""

    property: Text | InstanceOf[Property]
    arithmetic: ArithmeticName | None = None
    timeout: Positive | None = None

    def __str__(self) -> str:
        name = self.property if isinstance(self.property, str) else self.property.name
        return f"property = {name}" + f" ({self.arithmetic} arithmetic)" * bool(self.arithmetic)


class OutputRange(Table):
    """The lower and the upper limit, of which one may be infinite: of the one `output`, or else of all."""

    output_range: Annotated[list[Annotated[float, AllowInfNan()]], Field(min_length=2, max_length=2)]
    output: Annotated[int, Field(ge=0)] | None = None
    arithmetic: ArithmeticName | None = None
    timeout: Positive | None = None

    def __str__(self) -> str:
        which = "" if self.output is None else f" of output {self.output}"
        return f"output_range = {self.output_range}{which}" + f" ({self.arithmetic} arithmetic)" * bool(
            self.arithmetic
        )


class Monotone(Table):
    """Each of the `outputs` moves only that way as one of the `inputs` rises. None is all that are free."""

    monotone: Literal["increasing", "decreasing"]
    inputs: Indices | None = None
    outputs: Indices | None = None
    timeout: Positive | None = None

    def __str__(self) -> str:
        chosen = {f" for outputs {self.outputs}": self.outputs, f" in inputs {self.inputs}": self.inputs}
        return f"monotone = {self.monotone}{''.join(filter(chosen.get, chosen))}"


# A requirement's kind is given by the one of these keys that it holds.
KINDS: dict[str, type[Table]] = {
    "max_lipschitz": MaxLipschitz,
    "min_certified": MinCertified,
    "min_radius": MinRadius,
    "min_mean_radius": MinMeanRadius,
    "lipschitz_baseline": LipschitzBaseline,
    "radius_baseline": RadiusBaseline,
    "property": HoldsProperty,
    "output_range": OutputRange,
    "monotone": Monotone,
    "max_sigma": MaxSigma,
}
REQUIREMENT_KEYS = {key for kind in KINDS.values() for key in kind.model_fields}

AnyTable = TypeVar("AnyTable", bound=Table)


def requirement(table: Mapping[str, Any]) -> Table:
    refuse_unknown(table, REQUIREMENT_KEYS)
    kinds = [key for key in KINDS if key in table]
    if len(kinds) != 1:
        raise InputError(f"a requirement holds exactly one of {', '.join(KINDS)}; give each its own table")
    if foreign := table.keys() - KINDS[kinds[0]].model_fields.keys():
        meant = min(foreign) == "tolerance" and issubclass(KINDS[kinds[0]], OnRadii)
        remedy = "remove it" + ", or write 'output_tolerance' for a regression" * meant
        raise InputError(f"'{min(foreign)}' does not go with {kinds[0]}; {remedy}")
    return validated(KINDS[kinds[0]], table)


def validated(kind: type[AnyTable], table: Mapping[str, Any]) -> AnyTable:
    refuse_unknown(table, kind.model_fields)
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0]
        if first["type"] == "missing":
            raise InputError(f"the key '{key}' is missing; add it") from None
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{key} = {table[str(key)]!r} cannot be used: {problem}") from None


def refuse_unknown(table: Iterable[str], known: Iterable[str]) -> None:
    choices = sorted(known)
    for key in table:
        if key not in choices:
            close = difflib.get_close_matches(key.lower(), choices, 1)
            hint = f"did you mean '{close[0]}'?" if close else f"the keys here are {', '.join(choices)}"
            raise InputError(f"unknown key '{key}'; {hint}")
