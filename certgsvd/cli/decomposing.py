"""The GSVD that `bias` and `pullback` look through: an ordinary model's certified one, or an SVDNet's."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Data, Model, Reading, Where, Work
from certgsvd.errors import InputError
from certgsvd.options import DEFAULT_SLACK, Progress, resolve_device

if TYPE_CHECKING:
    from certgsvd.decomposition.lift import Decomposition
    from certgsvd.frontends.data import Samples


@dataclass(frozen=True)
class Lens:
    anchor: Annotated[
        Path | None, Option(help="A file with the one sample x₀. Default: the domain's middle.")
    ] = None
    slack: Annotated[float, Option(metavar="EPS", help="Trades σ against distortion.")] = DEFAULT_SLACK
    encoder: Annotated[
        str | None, Option(metavar="file.py:factory", help="Builds a saved SVDNet's own encoder.")
    ] = None
    decoder: Annotated[
        str | None, Option(metavar="file.py:factory", help="Builds a saved SVDNet's own decoder.")
    ] = None

    def open(
        self, model: Model, data: Data, where: Where, reading: Reading, work: Work, progress: Progress
    ) -> "tuple[Decomposition, Samples]":
        from certgsvd.decomposition.svdnet_file import SUFFIX

        if Path(model.model).suffix.lower() == SUFFIX:
            net = self._svdnet(model, where).to(resolve_device(work.device))
            return net.gsvd(), data.read(net, reading)
        if self.encoder or self.decoder:
            raise InputError(f"--encoder and --decoder are for an SVDNet, saved as {SUFFIX}; drop them")
        network = model.load()
        samples, anchor = data.read(network, reading), reading.sample(self.anchor, network)
        domain = where.domain(network, reading)
        svd = certgsvd.gsvd(network, anchor, slack=self.slack, domain=domain, **vars(work), progress=progress)
        return svd, samples

    def _svdnet(self, model: Model, where: Where) -> "certgsvd.SVDNet":
        from certgsvd.frontends.load import build_module

        parts = [None if name is None else build_module(name) for name in (self.encoder, self.decoder)]
        net = certgsvd.SVDNet.load(model.model, *parts)
        given = vars(model) | vars(where) | vars(self)
        plain = (
            vars(Model(model.model)) | vars(Where()) | vars(Lens(encoder=self.encoder, decoder=self.decoder))
        )
        idle = [f"--{name.replace('_', '-')}" for name in given if given[name] != plain[name]]
        if idle:
            raise InputError(f"an SVDNet's file holds its whole decomposition; drop {', '.join(idle)}")
        return net


def check_picture(path: Path | None) -> None:
    """Refuse, before the work, a picture that could not be written."""
    from certgsvd.reporting.figures import picture_format

    if path is not None:
        picture_format(path)
