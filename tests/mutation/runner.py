"""Finds, for each mutant, a test that fails with it and passes without it."""

import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pytest

from tests.mutation import history, ranking, trials
from tests.mutation.source import ROOT

CAUGHT, SURVIVED, BROKEN, EXEMPT = "caught", "survived", "broken", "exempt"
# These are slow, or do their work in other processes, which no mutant reaches.
IGNORED = [
    "campaign",
    "cuda",
    "examples",
    "mutation",
    "*_browser.py",
    "*_cluster.py",
    "*_corpus.py",
    "*_docs.py",
]


@dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""


class Search:
    def __init__(self, suite, mutants, patience):
        self.suite, self.mutants, self.patience, self.controls = suite, mutants, patience, {}

    def passes(self, test, fresh):
        """Whether the test passes by itself on the true source."""
        if (test, fresh) not in self.controls:
            trial = self.suite.trial([test], fresh=fresh)
            self.controls[test, fresh] = trial is not None and test in trial.passed and not trial.errors
        return self.controls[test, fresh]

    def likeliest(self, mutant):
        return [test for test in [history.catches().get(mutant.name)] if test in self.suite.items]

    def verdict(self, mutant):
        fresh, rejected, likeliest = self.suite.needs_import(mutant), set(), self.likeliest(mutant)
        while True:
            tests = likeliest or ranking.ranked(mutant, [t for t in self.suite.items if t not in rejected])
            trial = self.suite.trial(tests, mutant, math.inf if likeliest else self.patience, fresh)
            if trial is None:
                return Verdict(BROKEN, "a test hung, or its process died")
            if test := trial.catcher:
                # A failure counts only if no earlier test caused it.
                alone = trial if test == tests[0] else self.suite.trial([test], mutant, fresh=fresh)
                if alone and alone.catcher and self.passes(test, fresh):
                    history.record_catch(mutant.name, test)
                    return Verdict(CAUGHT, f"{test} ({trial.errors[test]})")
                rejected.add(test)
            elif not likeliest:
                for test, error in trial.errors.items():
                    if test in self.suite.items and self.passes(test, fresh):
                        return Verdict(BROKEN, f"{test} ({error})")
                return Verdict(SURVIVED, f"{len(trial.passed)} tests pass")
            likeliest = []

    def unmapped(self):
        """The tests never seen to run, by file, that lie near a mutant with no known catch."""
        times, catches, files = history.times(), history.catches(), {}
        modules = {m.definition.module for m in self.mutants if m.name not in catches}
        for test in self.suite.items:
            file = ranking.file_of(test)
            if test not in times and any(ranking.nearness(file, module) > 3 for module in modules):
                files.setdefault(file, []).append(test)
        return list(files.values())


# The workers inherit it, as collected tests cannot be pickled.
_search = None


def _map(tests):
    _search.suite.trial(tests)


def _verdict(index):
    return _search.verdict(_search.mutants[index])


def run(mutants, report, jobs, patience, mapping, paths=()):
    """Call `report(mutant, verdict)` for each mutant, and return pytest's status for the collection.

    With `mapping`, the nearby tests first run once on the true source to show which functions they call.
    """

    class Plugin:
        def pytest_runtestloop(self, session):
            global _search
            if session.testsfailed:
                raise session.Interrupted("some tests could not be collected")
            _search = Search(trials.Suite(session, ran_on_import, bytecode), mutants, patience)
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
                list(pool.map(_map, _search.unmapped() if mapping else []))
                for mutant, verdict in zip(mutants, pool.map(_verdict, range(len(mutants))), strict=True):
                    report(mutant, verdict)
            return True

    history.create()
    ran_on_import = trials.import_package()
    ignored = [f"--ignore-glob={ROOT}/tests/{pattern}" for pattern in IGNORED]
    with tempfile.TemporaryDirectory() as bytecode:
        where = paths or [str(ROOT / "tests"), str(ROOT / "proofs")]
        return pytest.main([*where, *ignored, *trials.OPTIONS], [Plugin()])
