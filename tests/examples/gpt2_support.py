"""The GPT-2 example's modules, and ways to run its programs."""

import sys

import numpy as np

import replicasim as rs
from tests.processes import EXAMPLES

sys.path.insert(0, str(EXAMPLES))
try:
    import gpt2
    import gpt2_programs
    import gpt2_weights
finally:
    sys.path.remove(str(EXAMPLES))

__all__ = ["fine_tuned", "gpt2", "gpt2_programs", "gpt2_weights", "logits_of"]


def logits_of(model, tokens, tensor_parallel):
    """The logits after each of the tokens."""
    prediction = gpt2_programs.Prediction(model, tensor_parallel, len(tokens))
    with rs.Session(prediction.ir, weights_to_host_on_exit=False) as session:
        ends = range(1, len(tokens) + 1)
        return np.stack([prediction.next_logits(session, tokens[:end]) for end in ends])


def fine_tuned(model, batches, tensor_parallel, data_parallel, **settings):
    """A row of loss and gradient norm for each batch, and the weights at the end."""
    _, sequences, tokens = batches.shape
    training = gpt2_programs.Training(
        model,
        tensor_parallel * data_parallel,
        tensor_parallel,
        share=sequences // data_parallel,
        length=tokens - 1,
        **settings,
    )
    with rs.Session(training.ir) as session:
        figures = np.array([training.step(session, batch) for batch in batches])
    return figures, training.weights(session)
