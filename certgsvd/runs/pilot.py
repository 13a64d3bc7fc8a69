"""Learns from a run's first samples which routes are worth their work on this model."""

from dataclasses import replace

import torch
from torch import Tensor

from certgsvd.core.radii.classifier import same
from certgsvd.core.radii.routes import ANCHORED, CROWN, FORM, OPTIMISED, SPLITTING
from certgsvd.options import Effort, Engine
from certgsvd.runs.job import Chunk, Job
from certgsvd.search.attack.rounds import attack
from certgsvd.search.radii.form import form_applies
from certgsvd.search.radii.prospects import crown_may_gain
from certgsvd.search.radii.search import ROUNDS, Search, crown_is_affordable

# The pilot takes so many correctly classified samples from among the first.
SAMPLES, AMONG = 6, 64
# Where the form proves this share of the attack's radii, routes that fit each sample add about 1%.
CLOSE = 0.7
# With so many samples to come, it pays to run every route on the pilot's, and to keep the winners.
MANY = 10 * SAMPLES


@torch.no_grad()
def with_routes(job: Job, x: Tensor, labels: Tensor | None) -> Job:
    """The job without the routes that are not expected to beat the others. That depends on no clock."""
    query, routes = job.query, set(job.routes)
    if job.effort is Effort.FAST or not form_applies(query):
        routes.discard(FORM)
    if job.engine is not Engine.NATIVE or not job.splitting:
        routes.discard(SPLITTING)
    if job.engine is not Engine.NATIVE or query.norm != 2 or query.constants is None:
        return replace(job, routes=tuple(sorted(routes)))
    head = Chunk(0, x[:SAMPLES], None) if labels is None else Chunk(0, x[:AMONG], labels[:AMONG])
    first, own, predicted, at = job.classified(head)
    numbers = same(own, predicted).nonzero()[:SAMPLES, 0]
    search = Search(query, first[numbers], own[numbers], None, at and at[numbers]) if len(numbers) else None
    if search is not None:
        search.by_constants()
        # Every effort decides this alike, so that more effort never finds less.
        if crown_is_affordable(query) and not crown_may_gain(search.best, job.seed):
            routes.discard(CROWN)
        if job.effort is Effort.BALANCED and FORM in routes and _form_is_close(job, search, numbers):
            routes -= {OPTIMISED, ANCHORED, *([SPLITTING] if job.splitting <= 1 else [])}
            # On such a net a longer attack gains about 0.1%, which matters only for a verdict.
            job = replace(job, attack=Effort.FAST) if job.attack and job.eps is None else job
        elif job.effort is Effort.BALANCED and len(x) >= MANY and not job.eps_only:
            trial = replace(
                job, routes=tuple(sorted(routes - {SPLITTING})), eps=None, attack=None, seconds=None
            )
            proofs = trial.run(Chunk(0, search.x, None)).proofs
            routes &= {CROWN, SPLITTING, *(proof.route for own in proofs for proof in own)}
    return replace(job, routes=tuple(sorted(routes)))


def _form_is_close(job: Job, search: Search, numbers: Tensor) -> bool:
    query, plan = job.query, ROUNDS[Effort.BALANCED]
    search.by_form(replace(plan, form_stages=plan.form_stages[:1]), beyond_eps=True)
    task = job.network, query.classifier, search.x, search.labels
    _, distances = attack(
        *task, norm=2, domain=query.domain, effort=Effort.FAST, seed=job.seed, indices=numbers
    )
    return bool((search.best.radii / distances).mean() >= CLOSE)
