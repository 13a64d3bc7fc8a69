"""Weaken each rule, rounding term and guard in turn, and check that its tests fail."""

import argparse
import os
import sys
from collections import Counter

from tests.mutation import runner, table


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the mutants whose FILE:LABEL holds one of these")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    arguments = parser.parse_args()
    chosen = [m for m in table.load() if any(part in m.name for part in arguments.names or [""])]
    if not chosen:
        parser.error("no mutant has such a name")
    if not runner.prepare(sorted({test for mutant in chosen for test in mutant.tests})):
        return "The tests fail on the true source, so their failures would say nothing of a mutant."
    counts = Counter()
    for mutant, verdict in runner.verdicts(chosen, max(arguments.jobs, 1)):
        counts[verdict.outcome] += 1
        print(f"{verdict.outcome:9} {mutant.name}  {verdict.detail}", flush=True)
    print(f"{len(chosen)} mutants:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts[runner.CAUGHT] < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
