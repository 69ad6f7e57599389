"""Fine-tuning a language model and generating text, for gpt2.py and llama.py."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple

import fine_tuning_arguments as arguments
import fine_tuning_files as files
import numpy as np
from progress_bar import ProgressBar

import replicasim as rs
from replicasim import models


class Example(NamedTuple):
    description: str
    model: str
    tiny: models.Config
    # The default, where it divides the replica count.
    tensor_parallel: int


def training_plan(args, replicas):
    tp, pp = args.tensor_parallel, args.pipeline_parallel
    dp = replicas // (tp * pp)
    share = math.ceil(args.batch / dp)
    # A pipeline is kept busy by many small micro-batches.
    micro_batch = share if pp == 1 else 1
    return models.Plan(
        global_batch=dp * share,
        micro_batch=micro_batch,
        tp=tp,
        pp=pp,
        dp=dp,
        zero=1,
        dtype=args.dtype,
    )


def training_of(model, plan, args):
    config = replace(model.config, dropout=0, embedding_dropout=0, attention_dropout=0)
    adam = models.AdamW(learning_rate=args.learning_rate, clip=args.clip, weight_decay=0)
    return models.Training(replace(model, config=config), plan, args.length, adam)


def fine_tune(model, text, plan, args):
    """The model after training on sequences drawn at random from the tokens `text`."""
    training = training_of(model, plan, args)
    sequences = np.lib.stride_tricks.sliding_window_view(np.int32(text), args.length + 1)
    rng = np.random.default_rng(args.seed)
    stages = f"{plan.pp} pipeline x " if plan.pp > 1 else ""
    title = f"{plan.tp} tensor x {stages}{plan.dp} data parallel"
    with training, ProgressBar(title, args.steps) as bar:
        for _ in range(args.steps):
            loss, norm = training.step(rng.choice(sequences, plan.global_batch))
            bar.advance(loss)
    print(f"Last step: loss {loss:.4f}, gradient norm {norm:.4f}")
    return training.model()


def generate(model, prompt, count, plan):
    """The tokens `prompt`, followed by the likeliest token `count` times or until the text ends."""
    with models.Prediction(model, replace(plan, dp=1), len(prompt) + count) as prediction:
        return [*prompt, *prediction.generate(prompt, count)]


def main(example):
    replicas = rs.available_replicas()
    args = arguments.parse(example, replicas)
    text = arguments.training_text(args)
    loaded = files.tiny(example.tiny, args.seed) if args.tiny else files.load(args.model)
    model, tokenizer, folder = loaded
    prompt = tokenizer.encode(args.prompt)
    tokens = tokenizer.encode(text) if text is not None and args.steps else None
    arguments.check_fit(args, model.config, prompt, tokens)
    plan = training_plan(args, replicas)
    plan.check(model.config, len(prompt))
    if args.save:
        files.make_empty_folder(args.save)

    if tokens:
        model = fine_tune(model, tokens, plan, args)
    if args.save:
        files.save(model, folder, args.save)
    print(tokenizer.decode(generate(model, prompt, args.tokens, plan)))


def run(example):
    try:
        main(example)
    except models.ModelError as error:
        sys.exit(f"Error: {error}")
