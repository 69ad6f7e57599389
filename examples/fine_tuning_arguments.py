"""The fine-tuning examples' command line, and the checks that come before any replica starts."""

import argparse
import math
from pathlib import Path

from replicasim.models import ModelError

# A random model has nothing to say until it has learnt something.
TINY_TEXT = (
    "Every replica holds a part of the model and reads a part of the text. "
    "Together they take the very step that one replica would take alone.\n"
)

# For each option whose default depends on the model: that of a pretrained one, and of --tiny.
DEFAULTS = {
    "prompt": ("The history of computing began with", "Every replica"),
    "tokens": (20, 50),
    "steps": (20, 300),
    "learning_rate": (5e-5, 3e-3),
}


def count(text):
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return int(text)


def size(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def positive_number(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a finite number above 0")
    return float(text)


def parse(example, replicas):
    parser = argparse.ArgumentParser(description=example.description)
    source = parser.add_mutually_exclusive_group().add_argument
    source("--model", default=example.model, help="a folder, or a name on the hub")
    source("--tiny", action="store_true", help="a small random model that needs no download")
    parser.add_argument("--tensor-parallel", type=size, help="replicas that split each layer")
    parser.add_argument("--pipeline-parallel", type=size, default=1, help="stages of layers")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32", help="to compute in")

    generating = parser.add_argument_group("generating").add_argument
    generating("--prompt", help="the text to continue")
    generating("--tokens", type=count, help="how many tokens to add")

    tuning = parser.add_argument_group("fine-tuning, which comes first").add_argument
    tuning("--text", type=Path, help="a UTF-8 file to train on")
    tuning("--steps", type=count, help="how many steps to take")
    tuning("--batch", type=size, default=4, help="sequences in a step, over all replicas")
    tuning("--length", type=size, default=64, help="tokens in a sequence")
    tuning("--learning-rate", type=positive_number, help="Adam's step size")
    tuning("--clip", type=positive_number, default=1.0, help="the largest gradient norm")
    tuning("--seed", type=count, default=0, help="decides the batches, and the tiny model")
    tuning("--save", type=Path, help="a new folder for the fine-tuned model")

    args = parser.parse_args()
    if args.save and args.tiny:
        parser.error("--save needs a pretrained model, not --tiny")
    if (args.save or args.steps) and not (args.text or args.tiny):
        parser.error("--steps and --save need a file to train on: give --text")
    for name, (pretrained, tiny) in DEFAULTS.items():
        if getattr(args, name) is None:
            setattr(args, name, tiny if args.tiny else pretrained)
    left = replicas
    for flag in ("pipeline", "tensor"):
        name = f"{flag}_parallel"
        setattr(args, name, getattr(args, name) or math.gcd(left, example.tensor_parallel))
        if left % getattr(args, name):
            what = "the replica count" if left == replicas else "the replicas of a stage"
            raise ModelError(
                f"--{flag}-parallel {getattr(args, name)} does not divide {what}, "
                f"{left}. Set that with: replicasim run -n N"
            )
        left //= getattr(args, name)
    return args


def training_text(args):
    """The text to fine-tune on, or None."""
    if args.text is None:
        return TINY_TEXT if args.tiny else None
    try:
        return args.text.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Cannot read {args.text}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ModelError(f"{args.text} is not UTF-8 text. Save it as UTF-8.") from None


def check_fit(args, config, prompt, text):
    """Refuse what the model cannot take. `prompt` and `text` are tokens, and `text` may be None."""
    limit = f"the model's {config.positions} positions"
    if config.heads % args.tensor_parallel:
        raise ModelError(
            f"--tensor-parallel {args.tensor_parallel} does not divide "
            f"the model's {config.heads} heads."
        )
    if not prompt:
        raise ModelError("The prompt is empty: give the model something to continue.")
    if len(prompt) + args.tokens > config.positions:
        raise ModelError(
            f"The prompt's {len(prompt)} tokens and --tokens {args.tokens} exceed {limit}."
        )
    if text is not None and args.length > config.positions:
        raise ModelError(f"--length {args.length} exceeds {limit}.")
    if text is not None and len(text) <= args.length:
        raise ModelError(
            f"The text is too short: it has {len(text)} tokens, "
            f"and --length {args.length} needs {args.length + 1}."
        )
