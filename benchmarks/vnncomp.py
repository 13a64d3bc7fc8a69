"""VNN-COMP instances, decided by `certgsvd.prove` and by the peer vibecheck-nn, each on one thread.

pip install --no-deps --target PEER vibecheck-nn==1.1.0 gurobipy onnx2torch onnxsim
python benchmarks/vnncomp.py --peer PEER --results all.csv [--families acasxu,...] [--timeout 30]
python benchmarks/vnncomp.py --tools certgsvd --results ours.csv --compare all.csv

Each tool is imported and warmed up in a process of its own, which forks for each instance. The time is the
CPU time of that fork and its children, from the unpacked files to the verdict. A verdict counts only if that
is within the timeout. Our time includes the checking pass, and another fork verifies the saved certificate.

A run skips what --results holds already. The exit status is 1 if a verdict contradicts instances.csv, or a
certificate does not verify.
"""

import argparse
import contextlib
import csv
import gc
import gzip
import importlib
import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

OURS, PEER = "certgsvd", "vibecheck"
COLUMNS = ["tool", "model", "property", "timeout", "verdict", "cpu", "wall"]
COLUMNS += ["leaves", "bytes", "verify_cpu", "error"]
DECIDED = ("sat", "unsat")
GRACE = 5  # seconds past the timeout at which a fork is killed
# The tools import these late, which would otherwise be timed.
LATE_IMPORTS = {
    OURS: ["torch._dynamo", "onnxruntime", "scipy.optimize"],
    PEER: ["torch._dynamo", "onnxruntime", "scipy.optimize", "gurobipy", "onnx2torch", "onnxsim"],
}
WARM_UP = ("acasxu/ACASXU_run2a_2_2_batch_2000.onnx.gz", "acasxu/prop_{}.vnnlib.gz")


def clocks():
    """The CPU seconds of this process with its finished children, and the wall clock."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages), time.monotonic()


def since(start):
    cpu, wall = (round(now - then, 3) for now, then in zip(clocks(), start, strict=True))
    return {"cpu": cpu, "wall": wall}


def decide_ours(model, claim, timeout):
    import certgsvd

    start = clocks()
    network = certgsvd.load(model)
    stated = certgsvd.read_property(claim, network)
    answer = certgsvd.prove(network, stated, timeout=max(timeout - since(start)["wall"], 0.01))
    row = since(start) | {"verdict": {"proved": "unsat", "refuted": "sat"}.get(answer.verdict, "unknown")}
    if row["verdict"] == "unsat":
        answer.save(certificate := claim.with_suffix(".cert"))
        row |= {"leaves": answer.leaves, "bytes": certificate.stat().st_size}
    return row


def verify_ours(model, claim):
    import certgsvd

    start = clocks()
    certgsvd.verify(claim.with_suffix(".cert"), certgsvd.load(model))
    return {"verify_cpu": since(start)["cpu"]}


def decide_peer(model, claim, timeout):
    from vibecheck import verify

    start = clocks()
    verdict = verify(net=str(model), spec=str(claim), timeout=timeout).verdict
    return since(start) | {"verdict": verdict}


DECIDERS = {OURS: decide_ours, PEER: decide_peer}


def attempt(work, *arguments):
    try:
        return work(*arguments)
    except (Exception, SystemExit) as error:  # noqa: BLE001  (a tool's failure is a result)
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


def in_fork(limit, work, *arguments):
    """The row that `work` returns in a fork, which is killed with its children after `limit` seconds."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def answer():
        os.setpgid(0, 0)
        sender.send(attempt(work, *arguments))

    fork = multiprocessing.get_context("fork").Process(target=answer)
    fork.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(limit) else {"error": "killed past the timeout"}
    except EOFError:
        return {"error": "the process died"}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(fork.pid, signal.SIGKILL)
        fork.join()


@contextlib.contextmanager
def unpacked(corpus, model, claim):
    """Plain copies of an instance's files. Their names are unique, since the peer caches by name."""
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(folder, Path(folder).name + suffix) for suffix in (".onnx", ".vnnlib")]
        for copy, name in zip(copies, (model, claim), strict=True):
            content = (corpus / name).read_bytes()
            copy.write_bytes(gzip.decompress(content) if name.endswith(".gz") else content)
        yield copies


def warm_up(tool, corpus, log):
    """Imports all of the tool, and lets it prove one easy property and refute another."""
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    parts = pkgutil.walk_packages(importlib.import_module(tool).__path__, f"{tool}.")
    for name in [*LATE_IMPORTS[tool], *(part.name for part in parts if not part.name.endswith("__main__"))]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for number in (1, 2):
        with unpacked(corpus, WARM_UP[0], WARM_UP[1].format(number)) as files:
            DECIDERS[tool](*files, 30)
    gc.freeze()  # or each fork's first collection would copy every page


def measure(tool, corpus, instance, timeout):
    row = {"tool": tool, "model": instance["model"], "property": instance["property"], "timeout": timeout}
    with unpacked(corpus, instance["model"], instance["property"]) as files:
        row |= {"verdict": "unknown"} | in_fork(timeout + GRACE, DECIDERS[tool], *files, timeout)
        if "bytes" in row:
            row |= in_fork(10 * timeout + GRACE, verify_ours, *files)
    return row


def read_rows(path):
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def key(row):
    return row["model"], row["property"]


def run(tool, instances, options):
    """Appends a row to the results for each instance that has none for this tool and timeout."""
    rows = read_rows(options.results)
    done = {key(row) for row in rows if row["tool"] == tool and float(row["timeout"]) == options.timeout}
    host = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with host, options.results.open("a", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, COLUMNS)
        if not file.tell():
            writer.writeheader()
        if waiting := [instance for instance in instances if key(instance) not in done]:
            host.submit(warm_up, tool, options.corpus, options.log).result()
        for instance in waiting:
            row = host.submit(measure, tool, options.corpus, instance, options.timeout).result()
            writer.writerow(row)
            print(*(f"{value}" for value in row.values()), file=sys.stderr, flush=True)


def faults(instances, rows):
    """A line for each verdict that contradicts the agreed one, and each certificate that did not verify."""
    agreed = {key(instance): instance["verdict"] for instance in instances}
    for row in (row for row in rows if key(row) in agreed):
        where = f"{row['tool']} on {row['model']}, {row['property']}"
        if row["verdict"] in DECIDED and row["verdict"] != agreed[key(row)]:
            yield f"CONTRADICTION: {where} says {row['verdict']}"
        if row["bytes"] and not row["verify_cpu"]:
            yield f"NOT VERIFIED: {where}: {row['error']}"


def summary(instances, rows, timeout):
    """The cells of the table for a set of instances. Of two rows for one instance, the later counts."""
    agreed = {key(instance): instance["verdict"] for instance in instances}
    latest = {(row["tool"], key(row)): row for row in rows if key(row) in agreed}
    ran, won = {OURS: 0, PEER: 0}, {OURS: {}, PEER: {}}
    for (tool, name), row in latest.items():
        ran[tool] += 1
        if row["verdict"] == agreed[name] and float(row["cpu"]) <= timeout:
            won[tool][name] = row
    both = won[OURS].keys() & won[PEER].keys()
    seconds = {tool: sum(float(won[tool][name]["cpu"]) for name in both) for tool in won}
    proofs = [row for row in won[OURS].values() if row["verify_cpu"]]
    shares = [float(row["verify_cpu"]) / float(row["cpu"]) for row in proofs]
    return {
        **{f"{tool} decides": f"{len(won[tool])} of {ran[tool]}" for tool in won},
        "both": len(both),
        **{f"{tool} on those (CPU s)": f"{seconds[tool]:.1f}" for tool in won},
        "ratio": f"{seconds[OURS] / seconds[PEER]:.2f}" if both else "",
        "leaves": f"{sum(int(row['leaves']) for row in proofs):,}",
        "certificates (MB)": f"{sum(int(row['bytes']) for row in proofs) / 1e6:.2f}",
        "verify (CPU s)": f"{sum(float(row['verify_cpu']) for row in proofs):.1f}",
        "worst verify ÷ find": f"{max(shares):.2f}" if shares else "",
    }


def print_table(instances, rows, timeout):
    families = sorted({instance["family"] for instance in instances})
    groups = {name: [instance for instance in instances if instance["family"] == name] for name in families}
    table = [
        {"family": name, **summary(group, rows, timeout)}
        for name, group in (groups | {"all": instances}).items()
    ]
    print("|", " | ".join(table[0]), "|\n" + "|---" * len(table[0]) + "|")
    for line in table:
        print("|", " | ".join(map(str, line.values())), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpus", type=Path, default=Path("../shared/corpus/vnncomp"))
    parser.add_argument("--families", help="from instances.csv, with commas between; by default all")
    parser.add_argument("--every", type=int, default=1, help="take every n-th instance")
    parser.add_argument("--timeout", type=float, default=30)
    parser.add_argument("--tools", nargs="*", choices=DECIDERS, default=[OURS, PEER], help="none: only print")
    parser.add_argument("--peer", help="the folder that the peer was installed into")
    parser.add_argument("--results", type=Path, required=True, help="a CSV file, written row by row")
    parser.add_argument("--compare", type=Path, nargs="*", default=[], help="other runs' results to show")
    parser.add_argument("--log", default=os.devnull, help="a file for what the tools print")
    options = parser.parse_args()
    instances = read_rows(options.corpus / "instances.csv")
    known = {instance["family"] for instance in instances}
    families = set(options.families.split(",")) if options.families else known
    if not known or families - known:
        parser.error(f"the families in {options.corpus}/instances.csv are {sorted(known)}")
    if missing := [str(path) for path in options.compare if not path.exists()]:
        parser.error(f"there is no {missing[0]}")
    instances = [instance for instance in instances if instance["family"] in families][:: options.every]
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.path += [options.peer] if options.peer else []
    for tool in options.tools:
        run(tool, instances, options)
    rows = [row for path in (*options.compare, options.results) for row in read_rows(path)]
    print_table(instances, rows, options.timeout)
    if found := list(faults(instances, rows)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
