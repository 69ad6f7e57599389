"""The GPT-2 example's modules, and ways to run its programs."""

import sys
from argparse import Namespace

import numpy as np

from replicasim import models
from tests.processes import EXAMPLES

sys.path.insert(0, str(EXAMPLES))
try:
    import fine_tuning
    import fine_tuning_files as files
    import gpt2
finally:
    sys.path.remove(str(EXAMPLES))

__all__ = ["files", "fine_tuned", "fine_tuning", "gpt2", "logits_of", "training_of"]


def logits_of(model, tokens, tensor_parallel):
    """The logits after each of the tokens."""
    plan, count = models.Plan(tp=tensor_parallel), len(tokens)
    with models.Prediction(model, plan, count, window=count) as prediction:
        return prediction.logits(tokens)


def training_of(model, shape, tensor_parallel, data_parallel, **settings):
    """The example's training, for batches of this shape."""
    flags = {"tensor_parallel": tensor_parallel, "pipeline_parallel": 1, "dtype": "fp32"}
    args = Namespace(batch=shape[0], length=shape[1] - 1, **flags, **settings)
    plan = fine_tuning.training_plan(args, tensor_parallel * data_parallel)
    return fine_tuning.training_of(model, plan, args)


def fine_tuned(model, batches, tensor_parallel, data_parallel, **settings):
    """A row of loss and gradient norm for each batch, and the weights at the end."""
    training = training_of(model, batches.shape[1:], tensor_parallel, data_parallel, **settings)
    with training:
        figures = np.array([training.step(batch) for batch in batches])
    return figures, training.model().weights
