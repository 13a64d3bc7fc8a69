"""Assertions for pytest, decided as `certgsvd check` decides them.

Each raises AssertionError unless its requirement is proved, and InputError for bad input. `options` are
`domain`, `effort` (the most to spend), `device` and `seed`, and for radii `norm`, `arithmetic`, `task`,
`threshold`, `output_tolerance`, `raw_pixels` and `ignore_labels`, which samples without labels `y` need.
A property takes `arithmetic` and `timeout`.
"""

from pathlib import Path
from typing import Any

from certgsvd.core.errors import InputError
from certgsvd.core.graph.network import Network
from certgsvd.frontends.properties import Property
from certgsvd.gate import run, summary
from certgsvd.gate.candidate import Candidate
from certgsvd.gate.decide import Decision, decide
from certgsvd.gate.requirements import requirement

# Has pytest leave this module out of tracebacks.
__tracebackhide__ = True


def assert_lipschitz(network: Network, at_most: float, **options: Any) -> Decision:
    """The Lipschitz constant, in L2 or the `norm` given, is at most that."""
    return _assert(network, None, None, options, max_lipschitz=float(at_most))


def assert_sigma(network: Network, at_most: float, index: int = 1, **options: Any) -> Decision:
    """Some GSVD, with the `slack` given, has its σ of that index, counted from 1, at most that."""
    return _assert(network, None, None, options, max_sigma=float(at_most), index=index)


def assert_certified(
    network: Network, x: Any, y: Any = None, *, eps: float, share: float = 1.0, **options: Any
) -> Decision:
    """At least that share of the samples keeps its label within `eps`."""
    return _assert(network, x, y, options, min_certified=float(share), eps=float(eps))


def assert_mean_radius(
    network: Network, x: Any, y: Any = None, *, at_least: float, **options: Any
) -> Decision:
    """The mean radius is at least that. A misclassified sample counts as 0."""
    return _assert(network, x, y, options, min_mean_radius=float(at_least))


def assert_property(network: Network, claim: Property | str | Path, **options: Any) -> Decision:
    """The property, or the one in that VNN-LIB file, holds."""
    if "domain" in options:
        raise InputError("a property states its own inputs, so it takes no domain")
    return _assert(network, None, None, options, property=str(claim) if isinstance(claim, Path) else claim)


def assert_output_range(network: Network, low: float, high: float, **options: Any) -> Decision:
    """On the `domain`, every output, or the one numbered `output`, lies between those limits."""
    return _assert(network, None, None, options, output_range=[float(low), float(high)])


def assert_monotone(network: Network, direction: str = "increasing", **options: Any) -> Decision:
    """On the `domain`, the listed `outputs` move only that way as one of the listed `inputs` rises."""
    return _assert(network, None, None, options, monotone=direction)


def assert_no_regression(
    network: Network, baseline: str | Path, x: Any = None, y: Any = None, **options: Any
) -> Decision:
    """Within `tolerance` of a Lipschitz certificate or, with `x`, of a radius certificate (at `eps`)."""
    key = "lipschitz_baseline" if x is None else "radius_baseline"
    return _assert(network, x, y, options, **{key: str(baseline)})


def assert_config(config: str | Path | None = None) -> list[run.Result]:
    """Every requirement in the file is proved. Here an error fails the assertion too."""
    results = run.check(config)
    if not summary.passed(results):
        failures = [str(result) for result in results if result.verdict != "proved"]
        raise AssertionError("\n".join([summary.headline(results), *failures]))
    return results


def _assert(network: Network, x: Any, y: Any, options: dict[str, Any], **limits: Any) -> Decision:
    keys = "domain", "effort", "device", "seed", "raw_pixels"
    work = {key: options.pop(key) for key in keys if key in options}
    wanted = requirement(options | limits)
    decision = decide(wanted, Candidate(network, x, y, **work))
    if decision.verdict != "proved":
        raise AssertionError(f"{network.name}: {wanted}: {decision.verdict}: {decision.message}")
    return decision
