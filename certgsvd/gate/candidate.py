"""A model under test, with its data and domain."""

from dataclasses import dataclass, field
from typing import Any

from certgsvd.bounds.analysis import lipschitz
from certgsvd.bounds.result import LipschitzBound
from certgsvd.errors import InputError
from certgsvd.frontends.data import read_data, read_sample
from certgsvd.frontends.load import load
from certgsvd.frontends.vnnlib import read_vnnlib
from certgsvd.gate.config import Entry
from certgsvd.graph.domain import EVERYWHERE, Domain
from certgsvd.graph.network import Network
from certgsvd.options import Effort, Method, Progress, choose, silent


@dataclass(frozen=True, eq=False)
class Candidate:
    """`effort` is the most that one requirement may take."""

    network: Network
    x: Any = None
    y: Any = None
    domain: Domain = EVERYWHERE
    effort: str = Effort.BALANCED
    device: str = "auto"
    seed: int = 0
    progress: Progress = silent
    _bounds: dict[tuple[Method, Effort], LipschitzBound] = field(default_factory=dict, init=False)

    @staticmethod
    def of(entry: Entry, progress: Progress = silent) -> "Candidate":
        """Paths are read from the current folder."""
        options = entry.model_dump(include={"weights", "input_shape", "mean", "std", "trust_pickle"})
        network = load(entry.model, **options)
        x = y = None
        if entry.data:
            options = entry.model_dump(include={"label_column", "limit", "scale", "layout"})
            samples = read_data(entry.data, network.input_shape, **options)
            x, y = samples.x, samples.y
        domain = _domain(entry, network)
        return Candidate(network, x, y, domain, entry.effort, entry.device, entry.seed, progress)

    @property
    def efforts(self) -> list[Effort]:
        return list(Effort)[: list(Effort).index(choose(Effort, self.effort)) + 1]

    @property
    def options(self) -> dict[str, Any]:
        """What both `lipschitz` and `radius` take."""
        return {"domain": self.domain, "device": self.device, "seed": self.seed, "progress": self.progress}

    def bound(self, method: Method, effort: Effort) -> LipschitzBound:
        if (method, effort) not in self._bounds:
            self._bounds[method, effort] = lipschitz(
                self.network, method=method, effort=effort, **self.options
            )
        return self._bounds[method, effort]


def _domain(entry: Entry, network: Network) -> Domain:
    shape, center = network.input_shape, None
    if entry.box and entry.vnnlib:
        raise InputError("box and vnnlib each give a box; keep one")
    box = read_vnnlib(entry.vnnlib, shape) if entry.vnnlib else Domain(*entry.box or ())
    if entry.center:
        center = read_sample(entry.center, shape, scale=entry.scale, layout=entry.layout)
    return Domain(box.low, box.high, center, entry.within).fitted(shape)
