"""Weaken each rule, rounding term and guard in turn, and check that some test fails."""

import argparse
import ast
import hashlib
import math
import os
import sys
from collections import Counter

from tests.mutation import runner, table


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="only the mutants whose PATH:DEFINITION:LABEL holds one of these")
    add("--sample", type=int, metavar="N", help="only N mutants, each tried on every test if need be")
    add("--seed", type=int, default=0, help="of the sample")
    add("--exempt", action="store_true", help="run the exempt mutants instead, to find any that are caught")
    add("--patience", type=float, default=300, help="CPU seconds of tests before a mutant counts as survived")
    add("--tests", nargs="+", default=[], metavar="PATH", help="try only these tests")
    add("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    return parser.parse_args()


def sample(mutants, size, seed):
    """Each mutant draws its own lot, so that a new one changes the sample by at most one."""
    return sorted(mutants, key=lambda m: hashlib.sha256(f"{seed}:{m.name}".encode()).digest())[:size]


def _address(mutant):
    return f"{mutant.definition.module.replace('.', '/')}:{mutant.definition.name}:{mutant.label}"


def _kind(mutant):
    return "derived" if mutant.derived else "keyed"


def main():
    arguments, (mutants, stale) = _arguments(), table.load()
    named = [m for m in mutants if any(part in _address(m) for part in arguments.names or [""])]
    chosen = [m for m in named if bool(m.exemption) == arguments.exempt]
    if not chosen:
        return "No mutant has such a name."
    counts, patience = Counter(), arguments.patience
    if arguments.sample:
        # With no limit, the verdicts do not depend on the order of the tests or on the machine's speed.
        chosen, patience = sample(chosen, arguments.sample, arguments.seed), math.inf
    elif not arguments.exempt:
        counts.update((_kind(m), runner.EXEMPT) for m in named if m.exemption)

    def report(mutant, verdict):
        counts[_kind(mutant), verdict.outcome] += 1
        print(f"{verdict.outcome:9}{mutant.name}  {verdict.detail}", flush=True)
        if verdict.outcome != runner.CAUGHT:
            print(
                f"{'':9}{mutant.definition.path}:{mutant.old.lineno}: {ast.unparse(mutant.old)}", flush=True
            )

    if runner.run(chosen, report, max(arguments.jobs, 1), patience, not arguments.sample, arguments.tests):
        return "The tests could not be collected."
    for message in stale:
        print(f"{'stale':9}{message}")
    for kind in ("derived", "keyed"):
        own = {outcome: count for (of, outcome), count in sorted(counts.items()) if of == kind}
        print(f"{sum(own.values())} {kind}:", ", ".join(f"{n} {outcome}" for outcome, n in own.items()))
    wanted = {runner.SURVIVED, runner.BROKEN} if arguments.exempt else {runner.CAUGHT, runner.EXEMPT}
    return int(bool(stale) or any(outcome not in wanted for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
