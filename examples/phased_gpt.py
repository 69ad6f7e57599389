"""Train a GPT in the manner of Graphcore's applications: in phases, tensor and data parallel.

    mpirun -n 4 python -m replicasim run examples/phased_gpt.py --checkpoint saved
    replicasim tiles -n 256 examples/phased_gpt.py --gpt3

The model learns to count upwards from a random word. Run again with the same `--checkpoint`, it
goes on from where it stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from phased_gpt_model import Config
from phased_gpt_program import build_session

import replicasim as rs
from replicasim import addons

# The shape of GPT-3 175B (Brown and others, 2020), with the largest batch of that paper.
GPT3 = Config(
    layers=96,
    hidden=12288,
    heads=96,
    vocab=50257,
    seq=2048,
    dtype=rs.float16,
    tensor_parallel=32,
    batch=1536,
    micro_batch=1,
    loss_scaling=4096.0,
)


# The axis along which the tensor-parallel group cuts a variable, by the name of its layer.
CUT_AXES = {"word": 0, "q": -1, "k": -1, "v": -1, "output": 0, "up": -1, "down": 0, "logits": -1}


def initialise(session, config):
    """Draw each matrix whole and then cut it, so that every layout starts from the same model."""
    rng, tp = np.random.default_rng(0), config.tensor_parallel
    weights = addons.WeightsDict()
    for path, variable in session.state.fwd.to_dict().items():
        if variable.rank == 2:
            axis, shape = CUT_AXES[path.split(".")[-2]], list(variable.shape)
            shape[axis] *= tp
            whole = rng.normal(0, 0.02, shape).astype(config.dtype.as_numpy())
            weights[variable] = addons.shard(whole, tp, axis).reshape(variable.shape_on_host)
    session.write_variables_data(weights)


def sequences(config, step):
    """A step's batch. Each sequence is one longer than the model's, for the labels."""
    starts = np.random.default_rng(step).integers(config.vocab, size=(config.batch, 1))
    return (starts + np.arange(config.seq + 1)) % config.vocab


def train_step(session, config, learning_rate):
    """Train on the next batch, and return its loss and its gradient's norm."""
    tp, replicas = config.tensor_parallel, session.ir.replication_factor
    batch = sequences(config, session.session_state["steps"])

    def for_replicas(words):
        rows = words.reshape(-1, config.micro_batch * config.seq)
        return addons.tensor_parallel_input(rows, tp, replicas)

    inputs, outputs = session.inputs, session.outputs
    results = session.run(
        {
            inputs.words: for_replicas(batch[:, :-1]),
            inputs.labels: for_replicas(batch[:, 1:]),
            inputs.learning_rate: np.full(session._full_input_shape(()), learning_rate, np.float32),
        }
    )
    return results[outputs.loss].mean(), results[outputs.norm].flat[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpt3", action="store_true", help="take the shape of GPT-3 175B")
    parser.add_argument("--tensor-parallel", type=int)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save to")
    args = parser.parse_args()

    config, replicas = GPT3 if args.gpt3 else Config(), rs.available_replicas()
    tp = args.tensor_parallel or min(config.tensor_parallel, replicas)
    config = replace(config, tensor_parallel=tp)
    if replicas % tp or config.heads % tp or config.batch % (replicas // tp * config.micro_batch):
        parser.error(
            f"{config.heads} heads and {config.batch // config.micro_batch} micro-batches do not "
            f"divide among {replicas} replicas in tensor-parallel groups of {tp}."
        )

    session = build_session(config, replicas)
    if args.checkpoint and args.checkpoint.exists():
        session.load_checkpoint(args.checkpoint, report_missing="error")
    else:
        initialise(session, config)
    with session:
        for _ in range(args.steps):
            loss, norm = train_step(session, config, args.learning_rate)
            step = session.session_state["steps"]
            print(f"step {step}: loss {loss:.4f}, gradient norm {norm:.4f}")
    if args.checkpoint:
        session.save_checkpoint(args.checkpoint)


if __name__ == "__main__":
    main()
