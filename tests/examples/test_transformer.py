"""The examples of the built-in transformer, other than GPT-2's."""

import re

import numpy as np

from tests.processes import EXAMPLES, cli


def test_one_script_gives_the_same_figures_at_any_count():
    def figures(replicas):
        flags = ["--pp", 2, "--zero", 3, "--layers", 2, "--dropout", 0.1, "--micro-batch", 2]
        result = cli("run", "-n", replicas, EXAMPLES / "transformer.py", *flags)
        assert (result.returncode, result.stderr) == (0, "")
        return np.float64(re.findall(r"loss ([\d.]+), gradient norm ([\d.]+)", result.stdout))

    alone = figures(1)
    assert alone.shape == (3, 2)
    np.testing.assert_allclose(figures(4), alone, atol=2e-4)


def test_the_tiny_llama_learns_in_a_pipeline():
    flags = ["--tiny", "--pipeline-parallel", 2, "--steps", 30, "--length", 16, "--tokens", 4]
    result = cli("run", "-n", 2, EXAMPLES / "llama.py", *flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert "1 tensor x 2 pipeline x 1 data parallel" in result.stdout
    # A random model's loss is log(256), which is 5.5.
    assert float(re.search(r"Last step: loss ([\d.]+)", result.stdout)[1]) < 3.5
    assert "Every replica" in result.stdout
