"""The GSVD that `bias` and `pullback` work on: an ordinary model's certified one, or an SVDNet's."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import certgsvd
from certgsvd.cli.groups import Anchor, Data, Model, Reading, Shaping, Slack, Where, Work
from certgsvd.core.errors import InputError
from certgsvd.core.options import Progress
from certgsvd.frontends.sources import model_files
from certgsvd.options import DEFAULT_SLACK, Objective, resolve_device

if TYPE_CHECKING:
    from torch import nn

    from certgsvd.analyses.gsvd.lift import Decomposition
    from certgsvd.frontends.data import Samples


@dataclass(frozen=True)
class Decomposing:
    """The options that say which GSVD to take."""

    anchor: Anchor = None
    slack: Slack = DEFAULT_SLACK
    objective: Shaping = Objective.VOLUME
    encoder: Annotated[
        str | None, Option(metavar="file.py:factory", help="Builds a saved SVDNet's own encoder.")
    ] = None
    decoder: Annotated[
        str | None, Option(metavar="file.py:factory", help="Builds a saved SVDNet's own decoder.")
    ] = None

    def files(self) -> Iterator[Path]:
        for factory in filter(None, (self.encoder, self.decoder)):
            yield from model_files(factory)

    def open(
        self, model: Model, data: Data, where: Where, reading: Reading, work: Work, progress: Progress
    ) -> "tuple[Callable[[], Decomposition], Samples]":
        """Read all the files. The long work is left to the function that comes back."""
        from certgsvd.svdnet.file import SUFFIX

        if Path(model.model).suffix.lower() == SUFFIX:
            net = self._svdnet(model, where).to(resolve_device(work.device))
            return net.gsvd, data.read(net, reading)
        if self.encoder or self.decoder:
            raise InputError(f"--encoder and --decoder are for an SVDNet, saved as {SUFFIX}; drop them")
        network = model.load()
        samples, anchor = data.read(network, reading), reading.sample(self.anchor, network)
        options = {"slack": self.slack, "domain": where.domain(network, reading), **vars(work)}
        options |= {"objective": self.objective, "witnesses": False}
        return functools.partial(certgsvd.gsvd, network, anchor, **options, progress=progress), samples

    def _svdnet(self, model: Model, where: Where) -> "certgsvd.SVDNet":
        net = certgsvd.SVDNet.load(model.model, _part(self.encoder), _part(self.decoder))
        given = vars(model) | vars(where) | vars(self)
        plain = (
            vars(Model(model.model))
            | vars(Where())
            | vars(Decomposing(encoder=self.encoder, decoder=self.decoder))
        )
        idle = [f"--{name.replace('_', '-')}" for name in given if given[name] != plain[name]]
        if idle:
            raise InputError(f"an SVDNet's file holds its whole decomposition; drop {', '.join(idle)}")
        return net


def _part(factory: str | None) -> "nn.Module | None":
    from certgsvd.frontends.building import built_module
    from certgsvd.frontends.pytorch.wrappers import unwrapped

    if factory is None:
        return None
    with built_module(factory, weights=None, shape=(), trust_pickle=False) as (module, _):
        return unwrapped(module)
