"""The jobs, by name."""

from benchmarks.jobs import deep, transformer, wide

JOBS = {"deep": deep.JOB, "wide": wide.JOB, "transformer": transformer.JOB}
