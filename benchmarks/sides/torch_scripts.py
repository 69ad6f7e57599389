"""The tests' scripts for `torchrun`, under whichever launcher starts this one."""

import sys
from contextlib import contextmanager

import torch

from benchmarks.turns import serve
from tests.pytorch.scripts import training


@contextmanager
def steps_of(name):
    torch.manual_seed(0)
    yield getattr(training, name)().__next__


if __name__ == "__main__":
    # This is the device, which `training` has read.
    del sys.argv[1]
    training.STEPS = sys.maxsize
    training.start()
    serve(steps_of)
    torch.distributed.destroy_process_group()
