"""Shares out an obligation's clauses among the workers of a Ray cluster."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.crown.region import Region
from certgsvd.core.options import Progress
from certgsvd.core.trees.check import check_tree
from certgsvd.core.trees.obligations import Obligation
from certgsvd.options import resolve_device
from certgsvd.runs.workers import on_workers, worker_count
from certgsvd.search.trees.engine import Limits, Outcome, decide

Confirm = Callable[[Tensor, Tensor], list[Tensor | None]]


@dataclass(frozen=True, eq=False)
class Order:
    """`obligation` is on the CPU. `ask(name, *arguments)` calls the driver's `confirm` or `seconds_left`."""

    obligation: Obligation
    limits: Limits
    seed: int
    device_type: str
    ask: Callable[..., Any]


def decide_on_cluster(
    obligation: Obligation, confirm: Confirm, limits: Limits, seed: int, device_type: str, progress: Progress
) -> Outcome:
    """As `decide`, for regions that are boxes. Each worker has the whole `limits` for its group of clauses.

    A clause counts as proved only once its tree has passed the check in this process.
    """
    count, portable = len(obligation.clauses), _moved(obligation, torch.device("cpu"))
    # Clauses about one region share their splits, so they stay together where they can.
    by_region = portable.clauses.regions.argsort(stable=True)
    groups = [group.clone() for group in by_region.tensor_split(min(worker_count(device_type), count))]
    services: dict[str, Callable[..., Any]] = {
        "confirm": confirm,
        "seconds_left": lambda: limits.deadline - time.monotonic(),
    }
    finished = on_workers(
        _run,
        lambda ask: Order(portable, limits, seed, device_type, ask),
        groups,
        lambda name, *arguments: services[name](*arguments),
        device_type,
    )
    proved, lowest = torch.zeros(count, dtype=torch.bool), torch.full((count,), -torch.inf).double()
    trees, counterexamples, share, work = [], {}, 0.0, 0.0
    progress("Waiting for the workers", 0.0)
    with contextlib.closing(finished):
        for number, (group, outcome) in enumerate(finished, 1):
            share, work = share + outcome.share * len(group) / count, work + outcome.work
            lowest[group], counterexamples = outcome.lowest[group].double(), outcome.counterexamples
            if counterexamples:
                break
            progress(f"{number} of {len(groups)} groups of clauses are back from the cluster", share)
            for tree in outcome.trees:
                proved[check_tree(obligation, tree).cpu()] = True
                trees.append(tree)
    return Outcome(trees, proved, counterexamples, share, lowest, work)


def _moved(obligation: Obligation, device: torch.device) -> Obligation:
    region = Region.of_boxes(*(end.to(device) for end in obligation.region.box or obligation.region.hull()))
    return Obligation(
        obligation.graph.to(device), region, obligation.arithmetic, obligation.clauses.to(device)
    )


def _run(order: Order, group: Tensor) -> Outcome:
    # Each machine has its own clock.
    limits = replace(order.limits, deadline=time.monotonic() + order.ask("seconds_left"))
    obligation = _moved(order.obligation, resolve_device(order.device_type))
    outcome = decide(
        obligation, lambda *asked: order.ask("confirm", *asked), limits, seed=order.seed, clauses=group
    )
    return replace(outcome, proved=outcome.proved.cpu(), lowest=outcome.lowest.cpu())
