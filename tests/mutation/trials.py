"""Runs tests in a forked process in which one definition is weakened. No file is changed."""

import ast
import cProfile
import gc
import importlib.util
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
import types
from collections import defaultdict
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

from tests.mutation import history
from tests.mutation.ranking import file_of
from tests.mutation.source import ROOT, key_of

# Anything else, such as a NameError, says that the mutant is no working program.
DETECTIONS = {"AssertionError", "Failed", "OverflowError"}
DETECTIONS |= {"ProofFailure", "InputError", "UnsupportedModel", "InvalidCertificate"}
# A test that runs longer is taken to hang.
TEST_SECONDS = 120
# Plugins take longer to load than most mutants to run, and the project's own options need them.
OPTIONS = ["--disable-plugin-autoload", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib"]
OPTIONS += ["--assert=plain", "--tb=no", "--capture=no", "-qq", "--disable-warnings", f"--rootdir={ROOT}"]
PACKAGE = str(ROOT / "certgsvd")


def _called(profile):
    """The keys of the package's functions that ran. An inner function counts as the one around it."""
    codes = (entry.code for entry in profile.getstats() if not isinstance(entry.code, str))
    own = (code for code in codes if code.co_filename.startswith(PACKAGE))
    return {key_of(Path(code.co_filename), code.co_qualname.partition(".<")[0]) for code in own}


def _cpu_seconds():
    return time.process_time() + os.times().children_user


def _batches(tests):
    """The tests in ever longer runs, each sorted by file so that fixtures are shared."""
    start = 0
    while batch := tests[start : 2 * start + 1]:
        yield sorted(batch, key=file_of)
        start += len(batch)


class Trial:
    """A pytest plugin that runs tests until one detects a fault or the seconds are spent."""

    def __init__(self, seconds):
        self.deadline, self.known = _cpu_seconds() + seconds, history.times()
        self.passed, self.errors, self.observed, self.catcher, self.batch = set(), {}, [], None, []

    @property
    def is_over(self):
        return self.catcher is not None or _cpu_seconds() > self.deadline

    def pytest_exception_interact(self, node, call):
        raised = call.excinfo.value
        # Hypothesis reports several failures as a group.
        error = type(raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised).__name__
        self.errors[node.nodeid] = error
        if call.when == "call" and error in DETECTIONS:
            self.catcher = node.nodeid

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.passed.add(report.nodeid)

    def pytest_runtestloop(self, session):
        self.run({item.nodeid: item for item in session.items})
        return True

    def run(self, items):
        chosen = [items[test] for test in self.batch if test in items]
        for item, following in zip(chosen, [*chosen[1:], None], strict=False):
            if self.is_over:
                break
            signal.setitimer(signal.ITIMER_PROF, TEST_SECONDS)
            start, profile = _cpu_seconds(), cProfile.Profile(subcalls=False, builtins=False)
            if new := item.nodeid not in self.known:
                profile.enable()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            profile.disable()
            if new and item.nodeid not in self.errors:
                self.observed.append((item.nodeid, _cpu_seconds() - start, _called(profile)))


class Replaced(SourceFileLoader):
    """An import hook that gives one module another text. It neither reads nor writes cached bytecode."""

    def __init__(self, definition, text):
        super().__init__(definition.module, str(definition.path))
        self.text = text

    def find_spec(self, name, path, target=None):
        if name != self.name:
            return None
        return importlib.util.spec_from_file_location(name, self.path, loader=self)

    def get_code(self, fullname):
        return compile(self.text, self.path, "exec")


def _codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def import_package():
    """Import the package and warm its libraries, once for all forks. Returns the keys that ran on import."""
    # Neither threads nor a GPU survive a fork.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    import hypothesis
    import torch

    # If its first pass comes after an export, autograd refuses to run in any fork.
    torch.zeros((), requires_grad=True).backward()
    torch.export.export(torch.nn.Linear(1, 1), (torch.zeros(2, 1),)).run_decompositions()
    phases = [hypothesis.Phase.explicit, hypothesis.Phase.generate]
    hypothesis.settings.register_profile("mutation", derandomize=True, deadline=None, phases=phases)
    hypothesis.settings.load_profile("mutation")
    with cProfile.Profile(subcalls=False, builtins=False) as profile:
        for module in pkgutil.walk_packages([PACKAGE], "certgsvd."):
            if not module.name.endswith("__main__") and "auto_lirpa." not in module.name:
                importlib.import_module(module.name)
    return _called(profile)


class Suite:
    """The collected tests. Each trial is a fork of the process that collected them."""

    def __init__(self, session, ran_on_import, bytecode):
        self.session, self.ran_on_import, self.bytecode = session, ran_on_import, bytecode
        self.items = {item.nodeid: item for item in session.items}
        self.functions = defaultdict(list)
        for value in gc.get_objects():
            if type(value) is types.FunctionType:
                self.functions[value.__code__.co_filename, value.__code__.co_qualname].append(value)
        gc.freeze()

    def needs_import(self, mutant):
        """Whether the change may act while its module loads. Otherwise a function's code is swapped."""
        definition = mutant.definition
        if len(self.functions[str(definition.path), definition.name]) != 1:
            return True
        in_body = any(mutant.old is node for part in definition.node.body for node in ast.walk(part))
        return not in_body or definition.key in self.ran_on_import

    def trial(self, tests, mutant=None, seconds=float("inf"), fresh=False):
        """The finished `Trial`, or None if its process died. With `fresh` the package is imported anew."""
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as scratch, receiver:
            arguments = tests, mutant, seconds, fresh, scratch
            process = context.Process(target=lambda: sender.send(self._run(*arguments)))
            process.start()
            sender.close()
            try:
                return receiver.recv()
            except EOFError:
                return None
            finally:
                process.join()

    def _run(self, tests, mutant, seconds, fresh, scratch):
        tempfile.tempdir = scratch
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        trial = Trial(seconds)
        if fresh:
            _unload(mutant, self.bytecode)
        else:
            self.session.config.pluginmanager.register(trial)
            if mutant:
                self._swap(mutant)
        for trial.batch in _batches(tests):
            if trial.is_over:
                break
            if fresh:
                pytest.main([*sorted({str(ROOT / file_of(t)) for t in trial.batch}), *OPTIONS], [trial])
            else:
                trial.run(self.items)
        history.record_tests(trial.observed)
        trial.known = trial.observed = None
        return trial

    def _swap(self, mutant):
        path, name = str(mutant.definition.path), mutant.definition.name
        (function,) = self.functions[path, name]
        (function.__code__,) = (
            c for c in _codes(compile(mutant.source(), path, "exec")) if c.co_qualname == name
        )


def _unload(mutant, bytecode):
    # The forks share the other modules' bytecode, even where Python is told to write none.
    sys.pycache_prefix, sys.dont_write_bytecode = bytecode, False
    for name in list(sys.modules):
        if name.split(".")[0] in ("certgsvd", "tests", "proofs") and name != __name__:
            del sys.modules[name]
    if mutant:
        sys.meta_path.insert(0, Replaced(mutant.definition, mutant.source()))
