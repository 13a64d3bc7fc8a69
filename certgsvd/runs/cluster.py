"""Runs the chunks of a radius job on the workers of a Ray cluster."""

import functools
import uuid
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.ellipsoids.check import Evidence, check
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.query import Constants, Query
from certgsvd.options import resolve_device
from certgsvd.runs.findings import Findings
from certgsvd.runs.job import Chunk, Job
from certgsvd.runs.workers import on_workers


@dataclass(frozen=True)
class Order:
    """A job with no tensor on a GPU, from which a worker builds its own. Equal if the run is the same."""

    run: str
    network: Network = field(compare=False)
    domain: Domain = field(compare=False)
    evidence: Evidence | None = field(compare=False)
    norm: float
    rule: DecisionRule
    arithmetic: Arithmetic
    choices: dict[str, Any] = field(compare=False)

    @staticmethod
    def of(job: Job, original: Callable[[Tensor], Tensor]) -> "Order":
        query, cpu = job.query, torch.device("cpu")
        return Order(
            uuid.uuid4().hex,
            replace(job.network, graph=job.network.graph.to(cpu), original=original),
            query.domain.fitted(job.network.input_shape),
            query.constants.proof.evidence if query.constants else None,
            query.norm,
            query.classifier.rule,
            query.arithmetic,
            job.choices,
        )


def spread(job: Job, chunks: Sequence[Chunk]) -> Generator[tuple[Chunk, Findings], None, None]:
    """Yield each chunk as it finishes. Closing the generator stops the workers."""
    order = functools.partial(Order.of, job)
    return on_workers(_run, order, map(Chunk.copy, chunks), job.network.original, job.device_type)


def _run(order: Order, chunk: Chunk) -> Findings:
    return _job(order).run(chunk)


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def _job(order: Order) -> Job:
    device = resolve_device(order.choices["device_type"])
    classifier = Classifier.of(order.network.graph.to(device), order.rule, order.arithmetic)
    evidence, constants = order.evidence, None
    if evidence is not None:
        constants = Constants.of(
            classifier.graph,
            evidence.matrices,
            lambda units: check(classifier.graph, {}, evidence, units=units),
        )
    domain = order.domain.fitted(order.network.input_shape, device)
    return Job(order.network, Query(classifier, order.norm, domain, constants), **order.choices)
