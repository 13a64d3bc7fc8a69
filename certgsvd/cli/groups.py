"""Options that several commands take, in groups."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Option

import certgsvd
from certgsvd.core.errors import InputError
from certgsvd.core.options import Arithmetic
from certgsvd.frontends.sources import model_files
from certgsvd.options import Effort, Objective

if TYPE_CHECKING:
    from torch import Tensor

    from certgsvd.core.graph.domain import Domain
    from certgsvd.core.graph.network import Network
    from certgsvd.frontends.bare import BareModel
    from certgsvd.frontends.data import Samples

Number = TypeVar("Number", int, float)
Loaded = TypeVar("Loaded")

Anchor = Annotated[Path | None, Option(help="A file with the one sample x₀. Default: the domain's middle.")]
Box = Annotated[
    tuple[float, float] | None, Option(metavar="LOW HIGH", help="Only inputs with all entries in this range.")
]
Device = Annotated[str, Option(metavar="[auto|cpu|cuda]")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="Seeds all random choices.")]
Timeout = Annotated[
    float | None, Option(metavar="S", help="Work for this many seconds, in place of the effort's limit.")
]
Rounding = Annotated[
    Arithmetic | None,
    Option(help="Whose rounding a proof covers. Default: that of the model's dtype. GPUs often use tf32."),
]
Shaping = Annotated[
    Objective, Option(help="largest keeps σ₁ at the Lipschitz bound; volume makes all σ small together.")
]
Slack = Annotated[float, Option(metavar="EPS", help="Trades σ against distortion.")]


@dataclass(frozen=True)
class Model:
    model: Annotated[
        str,
        Argument(help="An .onnx, .nnet or .pt2 file, file.py:factory, module:factory, timm:NAME or hf:NAME."),
    ]
    weights: Annotated[Path | None, Option(help="A checkpoint for a factory or a timm model.")] = None
    input_shape: Annotated[
        str | None, Option(metavar="3,32,32", help="One sample's shape, where the model does not say.")
    ] = None
    mean: Annotated[
        str | None,
        Option(metavar="M,...", help="Subtracted from the input first. Default: a timm or hf model's own."),
    ] = None
    std: Annotated[str | None, Option(metavar="S,...", help="Divides the input next.")] = None
    trust_pickle: Annotated[
        bool, Option("--trust-pickle", help="Open files that can run code, such as .pt2.")
    ] = False
    untrained: Annotated[bool, Option("--untrained", help="Accept a factory's random weights.")] = False
    input: Annotated[
        str | None, Option(metavar="NAME", help="The input, or the embedding layer, that is perturbed.")
    ] = None
    fix: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="The value of another input. Repeat it for each.")
    ] = None
    output_name: Annotated[str | None, Option(metavar="NAME", help="One of several outputs.")] = None

    def load(self) -> "Network":
        return self.loaded_by(certgsvd.load)

    def load_bare(self) -> "BareModel":
        return self.loaded_by(certgsvd.load_bare)

    def files(self) -> Iterator[Path]:
        yield from model_files(self.model)
        yield from map(Path, _assignments(self.fix or []).values())

    def loaded_by(self, loader: Callable[..., Loaded]) -> Loaded:
        return loader(
            self.model,
            weights=self.weights,
            input_shape=numbers(self.input_shape, int, "--input-shape"),
            mean=numbers(self.mean, float, "--mean"),
            std=numbers(self.std, float, "--std"),
            trust_pickle=self.trust_pickle,
            untrained=self.untrained,
            input=self.input,
            fixed=_assignments(self.fix or []),
            output=self.output_name,
        )


@dataclass(frozen=True)
class Work:
    effort: Annotated[Effort, Option(help="More effort never gives a worse bound.")] = Effort.BALANCED
    device: Device = "auto"
    seed: Seed = 0


@dataclass(frozen=True)
class GSVDWork(Work):
    effort: Annotated[
        Effort, Option(help="More effort searches longer for a small Σ, but a single σ can rise.")
    ] = Effort.BALANCED


@dataclass(frozen=True)
class Reading:
    """How the values in data files become inputs."""

    scale: Annotated[
        float | None,
        Option(help="Divide the values in data files by this: 255 for 8-bit pixels, 1 to keep them."),
    ] = None
    layout: Annotated[
        str | None, Option(metavar="[channels-first|channels-last]", help="How data files store images.")
    ] = None

    def sample(self, path: Path | None, network: "Network | BareModel") -> "Tensor | None":
        from certgsvd.frontends.data import read_sample

        if path is None:
            return None
        sample = read_sample(path, network.input_shape, **vars(self))
        _require_unnormalized(sample, network)
        return sample


@dataclass(frozen=True)
class Data:
    data: Annotated[
        Path, Argument(help="Samples and any labels: .npz, .npy, .pt, .safetensors, .csv or an image folder.")
    ]
    label_column: Annotated[str | None, Option(help="A CSV's column of labels, by name or position.")] = None
    limit: Annotated[int | None, Option(metavar="N", help="Use the first N samples only.")] = None

    def read(
        self, network: "Network | BareModel | certgsvd.SVDNet", reading: Reading, labelled: bool = True
    ) -> "Samples":
        from certgsvd.frontends.data import read_data, read_data_for

        options = {
            "label_column": self.label_column,
            "limit": self.limit,
            "labelled": labelled,
            **vars(reading),
        }
        if isinstance(network, certgsvd.Network):
            samples = read_data_for(network, self.data, **options)
        else:
            samples = read_data(self.data, network.input_shape, **options)
        if not isinstance(network, certgsvd.SVDNet):
            _require_unnormalized(samples.x, network)
        return samples


@dataclass(frozen=True)
class Where:
    """The domain. A box and a ball together mean their intersection."""

    box: Box = None
    center: Annotated[Path | None, Option(help="Only inputs near the one sample in this file.")] = None
    within: Annotated[float | None, Option(metavar="R", help="The L2 distance from --center.")] = None
    vnnlib: Annotated[Path | None, Option(help="Only inputs in this property's input box.")] = None

    def domain(self, network: "Network | BareModel", reading: Reading) -> "Domain":
        from certgsvd.frontends.data import read_domain

        domain = read_domain(network.input_shape, **vars(self), **vars(reading))
        if domain.center is not None:
            _require_unnormalized(domain.center, network)
        return domain


def _require_unnormalized(x: "Tensor", network: "Network | BareModel") -> None:
    from certgsvd.frontends.units import require_unnormalized

    require_unnormalized(x, network)


def _assignments(entries: list[str]) -> dict[str, str]:
    files = {name: file for name, _, file in (entry.partition("=") for entry in entries)}
    if len(files) < len(entries) or not all(files) or not all(files.values()):
        raise InputError("--fix takes NAME=FILE, once for each input, as in --fix mask=mask.npy")
    return files


def numbers(text: str | None, kind: type[Number], option: str) -> tuple[Number, ...] | None:
    try:
        return None if text is None else tuple(kind(part) for part in text.split(","))
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them, not {text!r}") from None
