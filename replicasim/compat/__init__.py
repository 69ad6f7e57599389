"""Makes `import popxl`, `popart` and `popdist` mean replicasim, once `install` is called.

It is also a pytest plugin that does so: `pytest -p replicasim.compat`. PYTEST_DONT_REWRITE
"""

__all__ = ["install"]


def install() -> None:
    """Make `popxl` and its module paths mean this package, and add a thin `popart` and `popdist`.

    `popxl_addons` comes to mean `replicasim.addons`. Call it before importing any of those. It
    holds for this process and the children that `multiprocessing` starts, and calling it again
    does nothing.
    """
    # Not at the top, since every replica imports this package and none needs these.
    from replicasim.compat import _attributes, _modules

    _attributes.attach()
    _modules.register()


def pytest_addoption() -> None:
    """The hook that pytest calls as soon as it loads a plugin, before any conftest or test."""
    install()
