"""Follows a tutorial as a reader would: saves its code, makes its edits, types its commands."""

import re
import shlex
from importlib.util import find_spec

import pytest

from tests.processes import ROOT, cli

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NOTICE = re.compile(r"replicasim: CPUs stand in .*\n")
FAILURES = ("fault:", "Error:", "do not match", "differ from step")


def patched(text, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert text.count(old) == 1, old
    return text.replace(old, new)


def pattern(shown):
    """`...` is any lines when it stands alone, and else any text within its line."""
    return "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in shown.splitlines()
    )


def follow(page, script):
    for language, block in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if language == "python":
            script.write_text(block)
        elif language == "diff":
            script.write_text(patched(script.read_text(), block))
        else:
            assert block.startswith("$ replicasim ")
            for exchange in block.split("$ replicasim ")[1:]:
                command, _, shown = exchange.partition("\n")
                result = cli(*shlex.split(command), cwd=script.parent)
                # A PyTorch script's notice comes before anything that it prints.
                notice = "".join(NOTICE.findall(result.stderr))
                printed = notice + result.stdout + NOTICE.sub("", result.stderr)
                assert re.fullmatch(pattern(shown), printed), f"{command}\n{printed}"
                assert result.returncode == any(words in shown for words in FAILURES)


def test_each_command_prints_what_the_page_says(tmp_path):
    follow("tutorial.md", tmp_path / "model.py")
    assert "w_rts" in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_each_command_prints_what_the_page_for_pytorch_says(tmp_path):
    follow("pytorch-tutorial.md", tmp_path / "train.py")
