"""A job in replicasim, with a `session.run` a step."""

from contextlib import contextmanager
from itertools import cycle

import replicasim as rs
from benchmarks.jobs import llama
from benchmarks.jobs.catalogue import JOBS
from benchmarks.jobs.job import Job, Training
from benchmarks.turns import serve


@contextmanager
def stepping(program: Training, job: Job):
    ir, inputs, labels, losses = program
    batches = job.stacked_batches(ir.replication_factor)
    feeds = cycle([{inputs: x, labels: y} for x, y in batches])
    with rs.Session(ir) as session:
        yield lambda: session.run(next(feeds))[losses].mean()


def training(case):
    name, replicas = case
    if name in llama.DTYPES:
        return llama.stepping(name, replicas)
    return stepping(JOBS[name].build(replicas), JOBS[name])


if __name__ == "__main__":
    serve(training)
