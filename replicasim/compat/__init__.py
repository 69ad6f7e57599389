"""Makes `import popxl`, `popart` and `popdist` mean replicasim, once `install` is called.

It is also a pytest plugin that does so: `pytest -p replicasim.compat`. PYTEST_DONT_REWRITE
"""

import os

__all__ = ["install"]

_DATACLASS_SWITCH = "REPLICASIM_DATACLASS_DEFAULTS"


def install(*, dataclass_defaults: bool = False) -> None:
    """Make `popxl` and its module paths mean this package, and add a thin `popart` and `popdist`.

    `popxl_addons` comes to mean `replicasim.addons`. Call it before importing any of those. It
    holds for this process and the children that `multiprocessing` starts, and calling it again
    does nothing.

    With `dataclass_defaults`, or with `REPLICASIM_DATACLASS_DEFAULTS=1` in the environment, a
    dataclass may have another's instance as a field's default, as it could until Python 3.10.
    """
    # Not at the top, since every replica imports this package and none needs these.
    from replicasim.compat import _attributes, _dataclass_defaults, _modules

    _attributes.attach()
    _modules.register()
    if dataclass_defaults:
        # Child processes import the program's configuration too.
        os.environ[_DATACLASS_SWITCH] = "1"
    if os.environ.get(_DATACLASS_SWITCH, "") not in ("", "0"):
        _dataclass_defaults.allow()


def pytest_addoption() -> None:
    """The hook that pytest calls as soon as it loads a plugin, before any conftest or test."""
    install()
