"""Runs tasks on the workers of a Ray cluster.

Workers get the graph. The original model, which confirms counterexamples and need not pickle, stays in
this process, and they reach it through a mailbox.
"""

import functools
import importlib.metadata
import itertools
import pickle
import re
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import ray
import ray.cloudpickle
import torch

from certgsvd.core.errors import CertgsvdError, InputError
from certgsvd.core.rigor.machine import standard_settings
from certgsvd.runs.mailbox import Mailbox

RESOURCES = {"cpu": "CPU", "cuda": "GPU"}
# How often a task starts again after its worker has died.
RETRIES = 3

Shared = TypeVar("Shared")
Task = TypeVar("Task")
Result = TypeVar("Result")


def device_type(device: str) -> str:
    """What the workers compute on. "auto" takes the cluster's GPUs if it has any."""
    has_gpus = bool(ray.cluster_resources().get("GPU"))
    if device == "cuda" and not has_gpus:
        raise InputError("the Ray cluster has no GPU: use --device cpu")
    return "cuda" if has_gpus and device != "cpu" else "cpu"


def worker_count(device_type: str) -> int:
    return max(int(ray.cluster_resources().get(RESOURCES[device_type], 0)), 1)


def on_workers(
    run: Callable[[Shared, Task], Result],
    shared: Callable[[Callable[..., Any]], Shared],
    tasks: Iterable[Task],
    answer: Callable[..., Any],
    device_type: str,
) -> Generator[tuple[Task, Result], None, None]:
    """Yield each task with `run(shared(ask), task)` as it finishes. Closing the generator stops the workers.

    A worker's call of `ask` is answered by `answer`, in this process.
    """
    mailbox: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Mailbox).remote()
    work: Any = ray.remote(num_gpus=int(device_type == "cuda"), max_retries=RETRIES, max_calls=0)(_work)
    # A layer with a user's rule may be defined in a factory's file, which workers cannot import.
    for name in [name for name in sys.modules if name.startswith("_certgsvd_model_")]:
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
    order, question = ray.put(shared(functools.partial(_ask, mailbox))), mailbox.take.remote()
    release, waiting, running = importlib.metadata.version("certgsvd"), iter(tasks), dict[Any, Task]()
    try:
        while True:
            # Ray lends out the core of a worker that waits for an answer, so more would crowd the machines.
            for task in itertools.islice(waiting, max(worker_count(device_type) - len(running), 0)):
                running[work.remote(release, run, order, task)] = task
            if not running:
                return
            (ready,), _ = ray.wait([*running, question])
            if ready == question:
                ticket, arguments = ray.get(question)
                with torch.no_grad():
                    mailbox.reply.remote(ticket, pickle.dumps(answer(*pickle.loads(arguments))))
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


def _result(finished: Any) -> Any:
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


def _ask(mailbox: Any, *arguments: Any) -> Any:
    # As bytes, so that the mailbox need not import torch.
    return pickle.loads(ray.get(mailbox.ask.remote(pickle.dumps(arguments))))


@standard_settings()
def _work(release: str, run: Callable[[Shared, Task], Result], order: Shared, task: Task) -> Result:
    if (own := importlib.metadata.version("certgsvd")) != release:
        raise InputError(f"a Ray worker has certgsvd {own}; install {release} on every machine")
    return run(order, task)
