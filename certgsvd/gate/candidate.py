"""A model under test, with its data and domain."""

from dataclasses import dataclass, field
from typing import Any

from certgsvd.analyses.lipschitz.analysis import lipschitz
from certgsvd.analyses.lipschitz.result import LipschitzBound
from certgsvd.core.graph.domain import EVERYWHERE, Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Progress, Task, silent
from certgsvd.frontends.data import read_data_for, read_domain
from certgsvd.frontends.load import load
from certgsvd.gate.config import Entry
from certgsvd.gate.requirements import KINDS, OnRadii, Table
from certgsvd.options import Effort, Method, choose
from certgsvd.reporting.failures import Subject


@dataclass(frozen=True, eq=False)
class Candidate:
    """`effort` is the most that one requirement may take. One may override the decision rule."""

    network: Network
    x: Any = None
    y: Any = None
    domain: Domain = EVERYWHERE
    effort: str = Effort.BALANCED
    device: str = "auto"
    seed: int = 0
    progress: Progress = silent
    task: str | None = None
    threshold: float | None = None
    raw_pixels: bool = False
    output_tolerance: float | None = None
    subject: Subject = field(default_factory=Subject)
    classes: tuple[str, ...] | None = None
    _bounds: dict[tuple[Any, ...], tuple[float, LipschitzBound]] = field(default_factory=dict, init=False)

    @staticmethod
    def of(entry: Entry, progress: Progress = silent) -> "Candidate":
        """Paths are read from the current folder."""
        loading = {"weights", "input_shape", "mean", "std", "trust_pickle", "untrained", "input"}
        options = entry.model_dump(include=loading)
        output = None if entry.output_name is None else str(entry.output_name)
        network = load(entry.model, **options, fixed=entry.fix, output=output)
        x = y = classes = None
        if entry.data:
            options = entry.model_dump(include={"label_column", "limit", "scale", "layout"})
            samples = read_data_for(network, entry.data, **options, labelled=not _only_regresses(entry))
            x, y, classes = samples.x, samples.y, samples.classes
        options = entry.model_dump(include={"box", "center", "within", "vnnlib", "scale", "layout"})
        domain = read_domain(network.input_shape, **options).fitted(network.input_shape)
        options = entry.model_dump(
            include={"effort", "device", "seed", "task", "threshold", "output_tolerance"}
        )
        # The data's reader has asked about the scale already.
        return Candidate(
            network,
            x,
            y,
            domain,
            progress=progress,
            raw_pixels=True,
            subject=Subject(entry.model_dump()),
            classes=classes,
            **options,
        )

    @property
    def fitted_domain(self) -> Domain:
        return self.domain.fitted(self.network.input_shape)

    @property
    def efforts(self) -> list[Effort]:
        return choose(Effort, self.effort).rungs

    @property
    def options(self) -> dict[str, Any]:
        """What both `lipschitz` and `radius` take."""
        return {"domain": self.domain, "device": self.device, "seed": self.seed, "progress": self.progress}

    def bound(
        self, method: Method, effort: Effort, norm: str, limit: float, timeout: float | None
    ) -> LipschitzBound:
        """An earlier one serves, unless it stopped at another limit and leaves this one open."""
        key = method, effort, norm, timeout
        if key in self._bounds:
            earlier, bound = self._bounds[key]
            splits = method is Method.ELLIPSOID and (effort is not Effort.FAST or timeout)
            if not splits or bound.verdict(limit) != "not proved" or bound.verdict(earlier) == "not proved":
                return bound
        options: dict[str, Any] = {"method": method, "effort": effort, "norm": norm, "timeout": timeout}
        self._bounds[key] = limit, lipschitz(self.network, limit=limit, **options, **self.options)
        return self._bounds[key][1]


def _only_regresses(entry: Entry) -> bool:
    """Whether no requirement reads the data's `y`, which may then be targets and not classes."""
    on_radii = [
        table for table in entry.require if any(issubclass(KINDS.get(key, Table), OnRadii) for key in table)
    ]
    return all(table.get("task", entry.task) == Task.REGRESSION for table in on_radii)
