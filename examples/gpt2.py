"""Fine-tune GPT-2 and generate text, tensor parallel and data parallel at once.

    replicasim run -n 4 examples/gpt2.py --text book.txt --prompt "Once upon a time"
    replicasim run -n 4 examples/gpt2.py --tiny

gpt2_model.py is the network, gpt2_layout.py spreads it over the replicas, and gpt2_programs.py
builds the two programs that run here. docs/gpt2.md explains them.
"""

import math
import sys

import gpt2_arguments
import gpt2_weights
import numpy as np
from gpt2_programs import Prediction, Training
from progress_bar import ProgressBar

import replicasim as rs


def fine_tune(model, text, replicas, args):
    """The model after training on sequences drawn at random from the tokens `text`."""
    data_parallel = replicas // args.tensor_parallel
    share = math.ceil(args.batch / data_parallel)
    training = Training(
        model,
        replicas,
        args.tensor_parallel,
        share=share,
        length=args.length,
        learning_rate=args.learning_rate,
        clip=args.clip,
    )
    sequences = np.lib.stride_tricks.sliding_window_view(np.int32(text), args.length + 1)
    rng = np.random.default_rng(args.seed)
    title = f"{args.tensor_parallel} tensor x {data_parallel} data parallel"
    with rs.Session(training.ir) as session, ProgressBar(title, args.steps) as bar:
        for _ in range(args.steps):
            chosen = rng.integers(len(sequences), size=data_parallel * share)
            loss, norm = training.step(session, sequences[chosen])
            bar.advance(loss)
    print(f"Last step: loss {loss:.4f}, gradient norm {norm:.4f}")
    return model._replace(weights=training.weights(session))


def generate(model, prompt, count, tensor_parallel):
    """The tokens `prompt`, followed by the likeliest token `count` times or until the text ends."""
    prediction = Prediction(model, tensor_parallel, len(prompt) + count)
    tokens = list(prompt)
    with rs.Session(prediction.ir, weights_to_host_on_exit=False) as session:
        for _ in range(count):
            token = int(prediction.next_logits(session, tokens).argmax())
            if token == model.config.eos_token_id:
                break
            tokens.append(token)
    return tokens


def main():
    replicas = rs.available_replicas()
    args = gpt2_arguments.parse(__doc__.splitlines()[0], replicas)
    text = gpt2_arguments.training_text(args)
    model = gpt2_weights.tiny(args.seed) if args.tiny else gpt2_weights.load(args.model)
    prompt = model.tokenizer.encode(args.prompt)
    tokens = model.tokenizer.encode(text) if text is not None and args.steps else None
    gpt2_arguments.check_fit(args, model.config, prompt, tokens)
    if args.save:
        gpt2_weights.make_empty_folder(args.save)

    if tokens:
        model = fine_tune(model, tokens, replicas, args)
    if args.save:
        gpt2_weights.save(model, args.save)
    print(model.tokenizer.decode(generate(model, prompt, args.tokens, args.tensor_parallel)))


if __name__ == "__main__":
    try:
        main()
    except gpt2_weights.InputError as error:
        sys.exit(f"Error: {error}")
