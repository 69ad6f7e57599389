import inspect
import re

import pytest

from replicasim._ir.op import Op
from scripts import api_reference

MODULES = list(api_reference.public_modules().values())


def test_the_page_is_up_to_date():
    stale = "docs/reference/api.md is stale: run `python scripts/api_reference.py`."
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.page(), stale


def test_everything_public_has_a_docstring():
    found = api_reference.documented()
    assert [path for _, path, value in found if not api_reference.contract(value)] == []


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_page_has_every_export(module):
    listed = re.findall(r"`(?:\w+\.)*(\w+)[(`.]", api_reference.PAGE.read_text(encoding="utf-8"))
    assert api_reference.exports(module).keys() <= set(listed)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_no_module_exports_private_or_borrowed_names(module):
    for name, value in api_reference.exports(module).items():
        assert not name.startswith("_")
        if inspect.isfunction(value) or inspect.isclass(value):
            assert value.__module__.startswith("replicasim."), name
            assert not (inspect.isclass(value) and issubclass(value, Op)), name
