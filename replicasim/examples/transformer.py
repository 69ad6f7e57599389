"""Train a tiny transformer for a few steps, under the plan that the flags give.

    replicasim run -n 8 examples/transformer.py --tp 2 --pp 2 --zero 1 --sequence-parallel
    replicasim run -n 1 examples/transformer.py --tp 2 --pp 2 --zero 1 --sequence-parallel

The replicas that the flags leave over are data parallel. One replica has no parallelism, whatever
the flags say, and takes the same batches, so both commands print the same figures.

The script is installed with the package, since `replicasim plan` prints a command that runs it.
"""

import argparse
import sys

import numpy as np

import replicasim as rs
from replicasim import models

SIZES = {"layers": 4, "hidden": 32, "heads": 4, "kv_heads": 0, "ffn": 0, "vocab": 64, "experts": 0}
PARALLELISM = {"tp": 1, "cp": 1, "pp": 1, "virtual_stages": 1, "ep": 1}
CHOICES = {
    "global_batch": 8,
    "micro_batch": 1,
    "zero": 0,
    "recompute": "none",
    "attention": "flash",
    "dtype": "fp32",
    "kernels": "eager",
}
OTHERS = {"family": "llama", "dropout": 0.0, "seq": 16, "steps": 3}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (SIZES | PARALLELISM | CHOICES | OTHERS).items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=type(default), default=default, help=f"default: {default}")
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--fused-loss", action="store_true")
    parser.add_argument("--reduce-dtype", help="default: fp16 with fp16, else fp32")
    parser.add_argument("--tied", action=argparse.BooleanOptionalAction, help="default: in gpt")
    return parser.parse_args()


def plan_for(args: argparse.Namespace, replicas: int) -> models.Plan:
    names = (*CHOICES, "sequence_parallel", "fused_loss", "reduce_dtype")
    settings = {name: getattr(args, name) for name in names}
    if replicas == 1:
        return models.Plan(**settings)
    model_parallel = args.tp * args.cp * args.pp
    if model_parallel < 1 or replicas % model_parallel:
        sys.exit(f"Error: tp x cp x pp ({model_parallel}) does not divide the {replicas} replicas.")
    sizes = {name: getattr(args, name) for name in PARALLELISM}
    return models.Plan(dp=replicas // model_parallel, **sizes, **settings)


def main() -> None:
    args = parse()
    sizes = {name: getattr(args, name) for name in (*SIZES, "tied")}
    dropouts = dict.fromkeys(("dropout", "embedding_dropout", "attention_dropout"), args.dropout)
    config = models.Config(family=args.family, positions=args.seq, **sizes, **dropouts)
    plan = plan_for(args, rs.available_replicas())
    rng = np.random.default_rng(0)
    with models.Training(models.Model.random(config, std=0.1), plan, args.seq) as training:
        for step in range(1, args.steps + 1):
            tokens = rng.integers(config.vocab, size=(plan.global_batch, args.seq + 1))
            loss, norm = training.step(tokens)
            print(f"Step {step}: loss {loss:.4f}, gradient norm {norm:.4f}")


if __name__ == "__main__":
    try:
        main()
    except models.ModelError as error:
        sys.exit(f"Error: {error}")
