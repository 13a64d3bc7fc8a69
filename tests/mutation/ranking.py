"""The order in which to try the tests on a mutant: by their chance to catch it, for each second."""

import ast
import functools
import re
import statistics
from collections import Counter, defaultdict

from tests.mutation import history
from tests.mutation.source import ROOT

UNKNOWN_SECONDS = 0.2
OVERHEAD_SECONDS = 0.01


def file_of(test):
    return test.partition("::")[0]


@functools.cache
def _vocabulary(file):
    """The words of the file's imports, and the names that each of its functions uses."""
    imported, used = set(), {}
    for node in ast.parse((ROOT / file).read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("certgsvd"):
            imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.FunctionDef):
            used[node.name] = set(re.findall(r"\w+", ast.unparse(node)))
    return imported, used


@functools.cache
def nearness(file, module):
    """1 for a test file that neither imports the module nor is named after it or its package, else more."""
    words, (*packages, last) = set(re.split(r"[/_.]", file)), module.split(".")
    near = 4 ** bool(words.intersection(packages)) * 3 ** (last in words)
    near *= 3 ** (module in _vocabulary(file)[0])
    # These files hold a test for each rounding term.
    return near * 4 if near > 1 and "allowances" in words else near


def ranked(mutant, tests):
    """Every test. Those that were seen not to call the mutant's function come last."""
    definition, times, catches = mutant.definition, history.times(), history.catches()
    module = definition.key.partition(":")[0]
    calling = history.callers(
        definition.key if isinstance(definition.node, ast.FunctionDef) else f"{module}:*"
    )
    for_module = {test for name, test in catches.items() if name.startswith(f"{module}:")}
    for_function = {test for name, test in catches.items() if name.startswith(f"{definition.key}:")}
    cases = Counter(test.partition("[")[0] for test in tests)

    # A test that never ran is taken to be as slow as those of its file that did.
    by_file = defaultdict(list)
    for test, seconds in times.items():
        by_file[file_of(test)].append(seconds)
    usual = {file: statistics.fmean(seconds) for file, seconds in by_file.items()}

    def rank(test):
        file, function = file_of(test), test.partition("[")[0]
        named = definition.name.rpartition(".")[2] in _vocabulary(file)[1].get(
            function.rpartition("::")[2], ()
        )
        chance = (
            nearness(file, definition.module) * 10**named * 4 ** (test in calling) / cases[function] ** 0.5
        )
        chance *= 6 ** (test in for_module) * 6 ** (test in for_function)
        seconds = times.get(test, usual.get(file, UNKNOWN_SECONDS)) + OVERHEAD_SECONDS
        return test in times and test not in calling and test not in for_function, seconds / chance

    return sorted(tests, key=rank)
