"""Which scripts count as PyTorch's, and what refuses them. None of this imports PyTorch."""

import pytest

import replicasim
from replicasim._support.torch_scripts import is_torch_script
from tests.processes import cli, write_script


@pytest.mark.parametrize(
    ("script", "helper", "wanted"),
    [
        ("import torch.distributed as dist", "", True),
        ("\ufefffrom torch import distributed\r\n", "", True),
        ("import torch\ntorch.distributed.barrier()", "", True),
        ("import torch\ntorch.cuda.set_device(0)", "", True),
        ("from transformers import Trainer", "", True),
        ("from transformers import AutoModel", "", False),
        ("from parts import helper", "from . import other", True),
        ("def main():\n import parts.other", "", True),
        ("import torch\nfrom torch.utils.data.distributed import DistributedSampler", "", False),
        ("import torch.distributed, popxl", "", False),
        ("import torch.distributed, parts.helper", "from replicasim import ops", False),
        ("'import torch.distributed'", "", False),
        ("import torch.distributed (", "", False),
    ],
)
def test_a_script_is_pytorchs_if_it_is_distributed_and_not_popxl(tmp_path, script, helper, wanted):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/helper.py").write_text(helper)
    (tmp_path / "parts/other.py").write_text("from torch.distributed.fsdp import fully_shard")
    assert is_torch_script(str(tmp_path / "train.py"), script.encode()) is wanted


@pytest.fixture
def script(tmp_path):
    return write_script(tmp_path, "print('ran')\nif 0: import torch.distributed")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("tiles", "tiles does not apply to a PyTorch script"),
        ("check --session 2", "has no sessions or streams"),
        (
            "plan --machine h100 --vary a=1,2",
            "is a PyTorch script, which this command does not take",
        ),
    ],
)
def test_what_does_not_apply_is_refused(script, command, reason):
    result = cli(*command.split(), script)
    assert (result.returncode, result.stdout) == (2, "")
    assert reason in result.stderr


def test_compare_has_no_session_to_choose(script):
    with pytest.raises(ValueError, match="no Session to choose"):
        replicasim.compare(script, replicas=2, session=1)


def test_flags_of_the_compiler_are_refused(script):
    result = cli("run", "--reproducible", script)
    assert result.returncode == 2
    assert "options: reproducible" in result.stderr


def test_no_torch_runs_it_once_as_python_would(script):
    assert cli("run", "-n", 2, "--no-torch", script).stdout == "ran\n"
