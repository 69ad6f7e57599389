"""`compare` on scripts for torchrun. One job at each count trains all the models at once."""

import json
import pickle
from importlib.util import find_spec
from pathlib import Path

import pytest

from replicasim._compare.pytorch.runs import compare_traces, traces_of
from tests.processes import cli, write_script

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")

SCRIPT = Path(__file__).with_name("scripts") / "compared.py"
RIGHT = {"ddp": 21, "fsdp": 12, "tensor_parallel": 4, "by_hand": 4, "through_python": 4}
WRONG = {
    "bypass": "this forward pass bypasses the DDP wrapper",
    "left_out": "the ranks no longer have the same 'left_out.2.bias'.",
    "sum_for_mean": "all_reduce is 2.00 times the reference",
    "clipped_early": "the result of _foreach_norm is",
    "clipped_idly": "hides this from the variables",
    "unequal_start": "at the start on replica 0, but not on replica 1",
}


@pytest.fixture(scope="module")
def compared():
    cases = [*RIGHT, *WRONG, "larger_batch", "other_weights", "local_statistics"]
    saved = pickle.dumps([traces_of(str(SCRIPT), cases, ranks, 2) for ranks in (1, 2)])

    def one(case):
        runs = pickle.loads(saved)
        for trace in (trace for run in runs for trace in run):
            trace.variables = {n: v for n, v in trace.variables.items() if n.startswith(f"{case}.")}
        return compare_traces(runs, {})

    return one


@pytest.mark.parametrize("case", RIGHT)
def test_right_scripts_agree(compared, case):
    found = compared(case)
    assert found.summary.endswith(f"agree over 2 steps, in {RIGHT[case]} variables."), found
    assert found.notes == ["Dropout was off, since PyTorch's masks depend on the number of ranks."]


@pytest.mark.parametrize("case", WRONG)
def test_mistakes_are_found_with_their_lines(compared, case):
    found = compared(case)
    assert found.exit_code == 1
    assert WRONG[case] in str(found)
    assert case in SCRIPT.read_text().splitlines()[found.difference.line - 1].partition("#")[2]


def test_a_batch_that_grows_with_the_ranks_is_not_the_same_data(compared):
    found = compared("larger_batch")
    assert (found.exit_code, found.difference.code) == (2, "different-data")
    assert "divide the batch size by the world size" in str(found)


def test_shards_of_other_weights_are_not_compared(compared):
    found = compared("other_weights")
    assert found.exit_code == 2
    assert "does not start with the reference's values" in str(found)
    assert "the same seed" in str(found)


def test_batch_norm_without_synchronisation_differs(compared):
    found = compared("local_statistics")
    assert found.exit_code == 1
    assert "SyncBatchNorm" in str(found)


def test_the_command_says_why_a_script_cannot_be_compared(tmp_path):
    script = write_script(tmp_path, "import torch.distributed\nprint('loaded')")
    result = cli("compare", "-n", 2, "--json", script)
    assert result.returncode == 2
    assert "without a training step" in json.loads(result.stdout)["difference"]["details"][0]
