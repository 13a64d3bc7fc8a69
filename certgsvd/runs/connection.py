"""Joins a Ray cluster, or starts a private Ray instance that stays on loopback."""

import atexit
import contextlib
import functools
import importlib.util
import logging
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from certgsvd.core.errors import InputError
from certgsvd.options import resolve_device

LOCAL = "local"
# Despite its name, Ray reads this on every system, once, on import. With "0" it keeps to loopback.
CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@contextlib.contextmanager
def connected(address: str, cpus: int | None = None) -> Iterator[None]:
    """A connection that this process already has is used, and left open. `cpus` limits a local instance."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs the ray package; run: pip install ray")
    if address == LOCAL and "ray" not in sys.modules:
        os.environ[CLUSTER_SWITCH] = "0"
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        if address == LOCAL:
            _start(cpus)
        else:
            _join(address)
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def devices(device: str, ray: str | None) -> Iterator[tuple[torch.device, str]]:
    """This process's device, and the type of those that run the chunks."""
    # A cluster may have GPUs though this machine has none.
    own = resolve_device("auto" if ray is not None and device == "cuda" else device)
    if ray is None:
        yield own, own.type
        return
    with connected(ray):
        from certgsvd.runs.workers import device_type

        yield own, device_type(device)


def _join(address: str) -> None:
    import ray

    try:
        # With no address, Ray would start an instance of its own, open to the network.
        ray.init(address or "auto", logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        raise InputError(
            f"cannot join the Ray cluster at '{address}' ({error}); check the address, or use --ray local"
        ) from error


def _start(cpus: int | None) -> None:
    import ray

    if os.environ.get(CLUSTER_SWITCH) != "0":
        raise InputError(
            f"ray was imported too early to be kept to loopback; set {CLUSTER_SWITCH}=0 first, "
            "or call ray.init() yourself"
        )
    inherited = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray's default lets any other program on the machine starve the workers.
        "RAY_worker_niceness": "0",
        "HOME": _home().name,
        "USERPROFILE": _home().name,
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with _environment(inherited):
        ray.init(
            LOCAL, num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
        )


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """One for the life of the process, since Ray remembers the access token that it writes there."""
    home = tempfile.TemporaryDirectory()
    atexit.register(home.cleanup)
    # Without this file Ray asks cloud metadata services where it runs, even with usage statistics off.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(previous)
