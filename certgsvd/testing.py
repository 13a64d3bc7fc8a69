"""Assertions for pytest, decided as `certgsvd check` decides them.

Each raises AssertionError unless its requirement is proved, and InputError for bad input. `options` are
`domain`, `effort` (the most to spend), `device`, `seed` and a module's `example`, and for radii `norm`,
`arithmetic`, `task`, `threshold`, `output_tolerance`, `raw_pixels` and `ignore_labels`, which samples
without labels need. A property takes `arithmetic` and `timeout`.
"""

from pathlib import Path
from typing import Any

from certgsvd.analyses.radius.samples import gathered
from certgsvd.calls import public
from certgsvd.core.errors import InputError
from certgsvd.core.options import Task, silent
from certgsvd.frontends.arguments import Model, as_domain, as_network
from certgsvd.frontends.properties import Property
from certgsvd.gate import run, summary
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.decide import decide
from certgsvd.gate.decision import Decision
from certgsvd.gate.requirements import requirement

# Has pytest leave this module out of tracebacks.
__tracebackhide__ = True


@public
def assert_lipschitz(network: Model, at_most: float, **options: Any) -> Decision:
    """The Lipschitz constant, in L2 or the `norm` given, is at most that."""
    return _assert(network, None, None, options, max_lipschitz=float(at_most))


@public
def assert_sigma(network: Model, at_most: float, index: int = 1, **options: Any) -> Decision:
    """Some GSVD, with the `slack` given, has its σ of that index, counted from 1, at most that."""
    return _assert(network, None, None, options, max_sigma=float(at_most), index=index)


@public
def assert_certified(
    network: Model, x: Any, y: Any = None, *, eps: float, share: float = 1.0, **options: Any
) -> Decision:
    """At least that share of the samples keeps its label within `eps`."""
    return _assert(network, x, y, options, min_certified=float(share), eps=float(eps))


@public
def assert_mean_radius(network: Model, x: Any, y: Any = None, *, at_least: float, **options: Any) -> Decision:
    """The mean radius is at least that. A misclassified sample counts as 0."""
    return _assert(network, x, y, options, min_mean_radius=float(at_least))


@public
def assert_property(network: Model, claim: Property | str | Path, **options: Any) -> Decision:
    """The property, or the one in that VNN-LIB file, holds."""
    if "domain" in options:
        raise InputError("a property states its own inputs, so it takes no domain")
    return _assert(network, None, None, options, property=str(claim) if isinstance(claim, Path) else claim)


@public
def assert_output_range(network: Model, low: float, high: float, **options: Any) -> Decision:
    """On the `domain`, every output, or the one numbered `output`, lies between those limits."""
    return _assert(network, None, None, options, output_range=[float(low), float(high)])


@public
def assert_monotone(network: Model, direction: str = "increasing", **options: Any) -> Decision:
    """On the `domain`, the listed `outputs` move only that way as one of the listed `inputs` rises."""
    return _assert(network, None, None, options, monotone=direction)


@public
def assert_no_regression(
    network: Model, baseline: str | Path, x: Any = None, y: Any = None, **options: Any
) -> Decision:
    """Within `tolerance` of a Lipschitz certificate or, with `x`, of a radius certificate (at `eps`)."""
    key = "lipschitz_baseline" if x is None else "radius_baseline"
    return _assert(network, x, y, options, **{key: str(baseline)})


@public
def assert_config(config: str | Path | None = None) -> list[run.Result]:
    """Every requirement in the file is proved. Here an error fails the assertion too."""
    results = run.check(config)
    if not summary.passed(results):
        failures = [str(result) for result in results if result.verdict != "proved"]
        raise AssertionError("\n".join([summary.headline(results), *failures]))
    return results


def _assert(network: Model, x: Any, y: Any, options: dict[str, Any], **limits: Any) -> Decision:
    keys = "domain", "effort", "device", "seed", "raw_pixels"
    work = {key: options.pop(key) for key in keys if key in options}
    example = options.pop("example", None)
    wanted = requirement(options | limits)
    work["domain"], claim = as_domain(work.get("domain")), limits.get("property")
    if x is None:
        network = as_network(network, example, claim.low.shape[1:] if isinstance(claim, Property) else None)
    else:
        labelled = not options.get("ignore_labels") and options.get("task") != Task.REGRESSION
        network, samples = gathered(network, x, y, work["domain"], example, labelled)
        x, y, work["classes"] = samples.x, samples.y, samples.classes
    decision = decide(wanted, public(Candidate)(network, x, y, **work, progress=silent))
    if decision.verdict != "proved":
        raise AssertionError(f"{network.name}: {wanted}: {decision.verdict}: {decision.message}")
    return decision
