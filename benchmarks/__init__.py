"""Times replicasim beside its peers: `scripts/benchmark`, or `python -m benchmarks`.

- `sections/` decide what is compared, and with which target.
- `sides/` are the programs that are timed, each in processes of its own.
- `jobs/` are the models that the sides train.
"""
