"""Runs tests in forked processes, each of which imports one weakened module. No file is changed."""

import gc
import importlib.util
import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import wait

import pytest

from tests.mutation.table import ROOT

CAUGHT, SURVIVED, BROKEN = "caught", "survived", "broken"
# Anything else, such as a NameError, says that the mutant is no working program.
DETECTIONS = ("AssertionError", "Failed", "ProofFailure", "InputError", "UnsupportedModel", "OverflowError")
CPU_SECONDS = 120
# Plugins take longer to load than most mutants to run, and the project's own options need them.
NO_PLUGINS = ["--disable-plugin-autoload", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
QUICKLY = ["-x", "--assert=plain", "--tb=no", "--capture=no"]


@dataclass(eq=False)
class Verdict:
    """As a pytest plugin, it records the first failure."""

    outcome: str = SURVIVED
    detail: str = ""

    def pytest_exception_interact(self, node, call):
        raised = call.excinfo.value
        # Hypothesis reports several failures as a group.
        error = type(raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised).__name__
        self.outcome = CAUGHT if call.when == "call" and error in DETECTIONS else BROKEN
        self.detail = f"{node.nodeid} ({error})"


class Weakened(SourceFileLoader):
    """An import hook for the mutant's module. It neither reads nor writes cached bytecode."""

    def __init__(self, mutant):
        module = ".".join(mutant.path.relative_to(ROOT).with_suffix("").parts)
        super().__init__(module, str(mutant.path))
        self.text = mutant.source()

    def find_spec(self, name, path, target=None):
        if name != self.name:
            return None
        return importlib.util.spec_from_file_location(name, self.path, loader=self)

    def get_code(self, fullname):
        return compile(self.text, self.path, "exec")


def run_tests(tests, *options):
    verdict, paths = Verdict(), [str(ROOT / "tests" / test) for test in tests]
    status = pytest.main([*paths, *NO_PLUGINS, *options], [verdict])
    if status and verdict.outcome == SURVIVED:
        return Verdict(BROKEN, f"pytest ended with status {status}")
    return verdict


def prepare(tests):
    """Run the tests on the true source, which also imports every library once for all the forks."""
    # Neither threads nor a GPU survive a fork.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    import torch

    # If its first pass comes after an export, autograd refuses to run in any fork.
    torch.zeros((), requires_grad=True).backward()
    verdict = run_tests(tests, "-q")
    for name in list(sys.modules):
        if name.split(".")[0] in ("certgsvd", "tests", "proofs") and not name.startswith("tests.mutation"):
            del sys.modules[name]
    gc.freeze()
    return verdict.outcome == SURVIVED


def _try(mutant, sender, cache):
    import resource  # Unix only, as forks are

    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.pycache_prefix, sys.dont_write_bytecode = cache, False
    sys.meta_path.insert(0, Weakened(mutant))
    sender.send(run_tests(mutant.tests, *QUICKLY))


def verdicts(mutants, jobs):
    """Each mutant with its verdict, as they finish."""
    # The forks share the bytecode of the other modules, even where Python is told to write none.
    with tempfile.TemporaryDirectory() as cache:
        yield from _forked(mutants, jobs, cache)


def _forked(mutants, jobs, cache):
    context, waiting, running = multiprocessing.get_context("fork"), list(mutants), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            mutant, (receiver, sender) = waiting.pop(0), context.Pipe(duplex=False)
            process = context.Process(target=_try, args=(mutant, sender, cache), daemon=True)
            process.start()
            running[process.sentinel] = mutant, process, receiver, sender
        for sentinel in wait(list(running)):
            mutant, process, receiver, _ = running.pop(sentinel)
            process.join()
            died = Verdict(BROKEN, f"the process ended with status {process.exitcode}")
            yield mutant, receiver.recv() if receiver.poll() else died
