"""The manual's whole programs run, and print what their comments say."""

import re

import pytest

from tests.processes import ROOT

PAGES = ["addons", "collectives", "gradients", "sharding", "transformer-ops", "variables"]


def programs():
    for page in PAGES:
        text = (ROOT / "docs" / f"{page}.md").read_text()
        for number, code in enumerate(re.findall(r"(?s)```python\n(import .*?)```", text)):
            yield pytest.param(code, id=f"{page}-{number}")


@pytest.mark.parametrize("code", list(programs()))
def test_a_program_prints_what_its_comments_say(code, capsys):
    promised = re.findall(r"(?m)^ *print\(.*\)  # (.*)$", code)
    assert promised
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines() == promised
