"""python -m tests.campaign --graphs N --seed S: checks seeds S to S + N − 1. Status 1 means a finding."""

import argparse
import contextlib
import gc
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from tests.campaign.case import Tally
from tests.campaign.trial import run

PROGRESS_EVERY = 50
# What torch has dropped from its caches is freed only by a full collection.
THAW_EVERY = 101
HEADINGS = {
    "family": "Graphs by family",
    "import": "Graphs by the runtimes whose models were imported (and: to one graph)",
    "wrapping": "Torch modules by what they hide behind wrappers",
    "kind": "Graphs by kind of claim",
    "part": "Runs by part",
    "effort": "Public functions by effort",
    "seconds": "CPU seconds by part",
    "claim": "Checks by claim",
    "oracle": "Checks by oracle",
    "radius": "Positive radii",
    "refusal": "Rightful refusals",
    "finding": "Findings",
}


def summary(tally):
    lines = []
    for group, heading in HEADINGS.items():
        rows = sorted((name, count) for (own, name), count in tally.counts.items() if own == group)
        lines += [f"{heading}:" if rows else f"{heading}: none"]
        lines += [f"  {count:>9,.0f}  {name}" for name, count in rows]
    return "\n".join(lines)


def checked(seed, everything):
    """The seed's tally, the lines that tell its findings, and the CPU seconds that it took."""
    start = time.process_time()
    with _collecting_once(thaw=seed % THAW_EVERY == THAW_EVERY - 1):
        tally, model = run(seed, everything)
    lines = [*dict.fromkeys(tally.findings), f"    {model}"] if tally.findings else []
    return tally, lines, time.process_time() - start


@contextlib.contextmanager
def _collecting_once(thaw):
    """An export sets off many garbage collections, and each full one walks all of torch's own objects."""
    gc.disable()
    try:
        yield
    finally:
        if thaw:
            gc.unfreeze()
        gc.collect()
        gc.freeze()
        gc.enable()


def _start_worker():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)


@contextlib.contextmanager
def _mapping(jobs):
    """A `map` that uses that many processes, and keeps the order."""
    with contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        if jobs == 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            yield map
        else:
            pool = ProcessPoolExecutor(jobs, initializer=_start_worker)
            stack.callback(pool.shutdown, cancel_futures=True)
            yield pool.map


def _options(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes; the results do not depend on it")
    parser.add_argument("--everything", action="store_true", help="run the costly parts on every graph")
    options = parser.parse_args(arguments)
    if min(options.graphs, options.jobs) < 1 or options.seed < 0:
        parser.error("--graphs and --jobs must be 1 or more, and --seed 0 or more")
    return options


def campaign(seeds, jobs, check):
    """Prints findings and progress in the order of the seeds, then a summary. Returns whether all is well."""
    tally, done, spent = Tally(), 0, 0.0
    try:
        with _mapping(jobs) as mapped:
            for own, lines, seconds in mapped(check, seeds):
                tally.add(own)
                done, spent = done + 1, spent + seconds
                if done % PROGRESS_EVERY == 0:
                    lines.append(
                        f"through seed {seeds[done - 1]}: {len(tally.findings)} findings, {spent:.0f} s"
                    )
                if lines:
                    print(*lines, sep="\n", flush=True)
    except KeyboardInterrupt:
        print(f"Interrupted: resume with --seed {seeds.start + done} --graphs {len(seeds) - done}")
    print(f"{done:,} graphs from seed {seeds.start} in {spent:.0f} CPU seconds")
    print(summary(tally))
    if tally.findings:
        print("To repeat one, add: --graphs 1 --seed SEED")
    return done == len(seeds) and not tally.findings


def main(arguments=None):
    options = _options(arguments)
    seeds = range(options.seed, options.seed + options.graphs)
    return 0 if campaign(seeds, options.jobs, partial(checked, everything=options.everything)) else 1


if __name__ == "__main__":
    sys.exit(main())
