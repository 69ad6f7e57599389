"""Fine-tune SmolLM2, a small Llama, and generate text.

    replicasim run -n 3 examples/llama.py --prompt "Once upon a time"
    replicasim run -n 2 examples/llama.py --pipeline-parallel 2 --text book.txt --save tuned

fine_tuning.py does the work, with replicasim.models. docs/fine-tuning.md lists the options.
"""

from fine_tuning import Example, run

from replicasim import models

EXAMPLE = Example(
    description=__doc__.splitlines()[0],
    model="HuggingFaceTB/SmolLM2-135M",
    tiny=models.Config(
        family="llama", layers=2, heads=6, kv_heads=3, hidden=48, positions=128, vocab=256
    ),
    tensor_parallel=3,
)

if __name__ == "__main__":
    run(EXAMPLE)
