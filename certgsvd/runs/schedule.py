"""Gets each chunk of a run from the journal, this process or a cluster."""

import contextlib
from collections.abc import Generator, Sequence

from certgsvd.core.options import Progress
from certgsvd.runs.findings import Findings
from certgsvd.runs.job import Chunk, Job
from certgsvd.runs.journal import Journal

Finished = Generator[tuple[Chunk, Findings], None, None]


def in_order(
    job: Job, chunks: Sequence[Chunk], journal: Journal | None, on_cluster: bool, progress: Progress
) -> Generator[Findings, None, None]:
    """Each chunk's findings in turn. A chunk is saved as soon as it finishes, even out of turn."""
    done: dict[int, Findings] = {}
    if journal:
        progress("Looking for finished samples", 0.0)
        done = journal.resume(job, chunks)
    missing = [chunk for chunk in chunks if chunk.first not in done]
    with contextlib.closing((_on_cluster if on_cluster else _here)(job, missing, progress)) as fresh:
        for chunk in chunks:
            while chunk.first not in done:
                finished, found = next(fresh)
                if journal:
                    journal.save(finished, found)
                done[finished.first] = found
            yield done.pop(chunk.first)


def _here(job: Job, chunks: Sequence[Chunk], progress: Progress) -> Finished:
    for number, chunk in enumerate(chunks):

        def report(doing: str, done: float, number: int = number, chunk: Chunk = chunk) -> None:
            samples = f"Samples {chunk.first + 1} to {chunk.first + len(chunk.x)}"
            progress(f"{samples}: {doing}", (number + done) / len(chunks))

        yield chunk, job.run(chunk, report)


def _on_cluster(job: Job, chunks: Sequence[Chunk], progress: Progress) -> Finished:
    from certgsvd.runs.cluster import spread

    progress("Starting the workers", 0.0)
    with contextlib.closing(spread(job, chunks)) as finished:
        for number, pair in enumerate(finished, 1):
            yield pair
            progress(f"{number} of {len(chunks)} chunks are back from the cluster", number / len(chunks))
