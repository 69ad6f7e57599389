"""32 narrow layers: many small ops and gradients, so overheads decide the time.

replicasim schedule -n 4 benchmarks/jobs/deep.py
"""

from benchmarks.jobs.dense import Dense

JOB = Dense(widths=(*[64] * 32, 10), batch=32, learning_rate=0.001)

if __name__ == "__main__":
    JOB.train()
