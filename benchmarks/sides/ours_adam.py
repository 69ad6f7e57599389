"""The wide job with Adam in replicasim. The case is the replica count and whether to shard."""

from benchmarks.jobs import adam, wide
from benchmarks.sides.ours import stepping
from benchmarks.turns import serve

if __name__ == "__main__":
    serve(lambda case: stepping(adam.build(*case), wide.JOB))
