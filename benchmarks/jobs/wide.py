"""Three wide layers: matrix products and 7 MiB of gradients decide the time.

replicasim schedule -n 4 benchmarks/jobs/wide.py
"""

from benchmarks.jobs.dense import Dense

JOB = Dense(widths=(784, 1024, 1024, 10), batch=64, learning_rate=0.01)

if __name__ == "__main__":
    JOB.train()
