"""Runs chunks on the workers of a Ray cluster.

Workers get the graph. The original model, which confirms counterexamples and need not pickle, stays in
this process, and they reach it through a mailbox.
"""

import functools
import importlib.metadata
import re
import sys
import uuid
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
import ray.cloudpickle
import torch
from torch import Tensor

from certgsvd.core.certificate.schema import DecisionRule
from certgsvd.core.ellipsoids.check import Evidence, check
from certgsvd.core.errors import CertgsvdError, InputError
from certgsvd.core.graph.domain import Domain
from certgsvd.core.graph.network import Network
from certgsvd.core.options import Arithmetic
from certgsvd.core.radii.classifier import Classifier
from certgsvd.core.radii.query import Constants, Query
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.options import resolve_device
from certgsvd.runs.findings import Findings
from certgsvd.runs.job import Chunk, Job
from certgsvd.runs.mailbox import Mailbox

RESOURCES = {"cpu": "CPU", "cuda": "GPU"}
# How often a chunk starts again after its worker has died.
RETRIES = 3


@dataclass(frozen=True)
class Order:
    """A job with no tensor on a GPU, from which a worker builds its own. Equal if the run is the same."""

    run: str
    release: str
    network: Network = field(compare=False)
    domain: Domain = field(compare=False)
    evidence: Evidence | None = field(compare=False)
    norm: float
    rule: DecisionRule
    arithmetic: Arithmetic
    choices: dict[str, Any] = field(compare=False)

    @staticmethod
    def of(job: Job, mailbox: Any) -> "Order":
        query, cpu = job.query, torch.device("cpu")
        original = functools.partial(_ask_driver, mailbox)
        return Order(
            uuid.uuid4().hex,
            importlib.metadata.version("certgsvd"),
            replace(job.network, graph=job.network.graph.to(cpu), original=original),
            query.domain.fitted(job.network.input_shape),
            query.constants.proof.evidence if query.constants else None,
            query.norm,
            query.classifier.rule,
            query.arithmetic,
            job.choices,
        )


def device_type(device: str) -> str:
    """What the workers compute on. "auto" takes the cluster's GPUs if it has any."""
    has_gpus = bool(ray.cluster_resources().get("GPU"))
    if device == "cuda" and not has_gpus:
        raise InputError("the Ray cluster has no GPU: use --device cpu")
    return "cuda" if has_gpus and device != "cpu" else "cpu"


def spread(job: Job, chunks: Sequence[Chunk]) -> Generator[tuple[Chunk, Findings], None, None]:
    """Yield each chunk as it finishes. Closing the generator stops the workers."""
    mailbox: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Mailbox).remote()
    task = ray.remote(num_gpus=int(job.device_type == "cuda"), max_retries=RETRIES, max_calls=0)(_work)
    # A layer with a user's rule may be defined in a factory's file, which workers cannot import.
    for name in [name for name in sys.modules if name.startswith("_certgsvd_model_")]:
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
    order, question = ray.put(Order.of(job, mailbox)), mailbox.take.remote()
    waiting, running = deque(chunks), dict[Any, Chunk]()
    try:
        while waiting or running:
            # Ray lends out the core of a worker that waits for an answer, so more would crowd the machines.
            while waiting and len(running) < max(
                ray.cluster_resources().get(RESOURCES[job.device_type], 0), 1
            ):
                chunk = waiting.popleft()
                running[task.remote(order, chunk.copy())] = chunk
            (ready,), _ = ray.wait([*running, question])
            if ready == question:
                ticket, x = ray.get(question)
                with torch.no_grad():
                    mailbox.reply.remote(ticket, job.network.original(torch.tensor(x)).numpy())
                question = mailbox.take.remote()
            else:
                yield running.pop(ready), _result(ready)
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True, recursive=False)
        # Ray prints a warning if the mailbox is killed with a call still open.
        ray.cancel(question)
        ray.wait([question], timeout=5)
        ray.kill(mailbox)


def _result(finished: Any) -> Findings:
    try:
        return ray.get(finished)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, CertgsvdError | MemoryError):
            raise error.cause from None
        if missing := re.search(r"No module named ('[^']+')", str(error)):
            raise InputError(
                f"a Ray worker cannot import {missing[1]}; install it on every machine"
            ) from error
        raise
    except (
        ray.exceptions.WorkerCrashedError,
        ray.exceptions.NodeDiedError,
        ray.exceptions.OutOfMemoryError,
    ) as error:
        raise InputError(
            "Ray's workers keep dying, perhaps for lack of memory; use a lower --effort or fewer workers"
        ) from error


def _ask_driver(mailbox: Any, x: Tensor) -> Tensor:
    return torch.tensor(ray.get(mailbox.ask.remote(x.detach().numpy())))


@standard_settings()
def _work(order: Order, chunk: Chunk) -> Findings:
    return _job(order).run(chunk)


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def _job(order: Order) -> Job:
    if (release := importlib.metadata.version("certgsvd")) != order.release:
        raise InputError(f"a Ray worker has certgsvd {release}; install {order.release} on every machine")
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
