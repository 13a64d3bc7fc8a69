"""python -m tests.campaign --graphs N --seed S: checks seeds S to S + N − 1. Status 1 means a finding."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.campaign.case import Tally
from tests.campaign.trial import run

PROGRESS_EVERY = 100
HEADINGS = {
    "family": "Graphs by family",
    "part": "Graphs by part",
    "seconds": "CPU seconds by part (onnx includes the others)",
    "claim": "Checks by claim",
    "oracle": "Checks by oracle",
    "radius": "Positive radii",
    "refusal": "Rightful refusals",
    "skipped": "Imports from torch that the oracle does not describe",
    "finding": "Findings",
}


def summary(tally):
    lines = []
    for group, heading in HEADINGS.items():
        rows = sorted((name, count) for (own, name), count in tally.counts.items() if own == group)
        lines += [f"{heading}:" if rows else f"{heading}: none"]
        lines += [f"  {count:>9,.0f}  {name}" for name, count in rows]
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--everything", action="store_true", help="run the costly parts on every graph")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    tally, done, start = Tally(), 0, time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        try:
            for seed in range(options.seed, options.seed + options.graphs):
                known = len(tally.findings)
                case, done = run(seed, tally, Path(folder), options.everything), done + 1
                if new := dict.fromkeys(tally.findings[known:]):
                    print(
                        *new,
                        f"    {case.spec}; on {case.domain.fitted(case.spec.shape).description}",
                        sep="\n",
                        flush=True,
                    )
                if done % PROGRESS_EVERY == 0:
                    spent = time.process_time() - start
                    print(f"through seed {seed}: {len(tally.findings)} findings, {spent:.0f} s", flush=True)
        except KeyboardInterrupt:
            print(f"Interrupted: resume with --seed {options.seed + done} --graphs {options.graphs - done}")
    print(f"{done:,} graphs from seed {options.seed} in {time.process_time() - start:.0f} CPU seconds")
    print(summary(tally))
    if tally.findings:
        print(f"To repeat one: --graphs 1 --seed SEED{' --everything' * options.everything}")
    return int(bool(tally.findings) or done < options.graphs)


if __name__ == "__main__":
    sys.exit(main())
