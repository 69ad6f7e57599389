"""Fine-tune GPT-2 and generate text, tensor parallel and data parallel at once.

    replicasim run -n 4 examples/gpt2.py --text book.txt --prompt "Once upon a time"
    replicasim run -n 4 examples/gpt2.py --tiny

fine_tuning.py does the work, with replicasim.models. docs/fine-tuning.md explains it.
"""

from fine_tuning import Example, run

from replicasim import models

EXAMPLE = Example(
    description=__doc__.splitlines()[0],
    model="distilbert/distilgpt2",
    tiny=models.Config(family="gpt", layers=2, heads=4, hidden=64, positions=128, vocab=256),
    tensor_parallel=2,
)

if __name__ == "__main__":
    run(EXAMPLE)
