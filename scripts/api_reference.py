"""Write docs/reference/api.md from the public signatures and docstrings."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import EnumType
from pathlib import Path
from types import ModuleType
from typing import Any

import replicasim
import replicasim.torch
from replicasim import addons, models, planning
from replicasim.compat import _modules

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"

INTRODUCTION = """\
# API reference

This page lists every public name, with its signature and a summary. `help()` gives the details.

Names are relative to `replicasim`. After `replicasim.compat.install()`, they also work under
`popxl`, except for those in `models` and `planning`, and `addons` is `popxl_addons`. A name that
several modules export is listed once, under its shortest path. An op whose name ends in `_`
overwrites its first argument or returns a view of it.

`python scripts/api_reference.py` writes this page from the docstrings, so make any change there.
"""

# The modules, or packages, that define each topic's functions and classes.
TOPICS = {
    "Programs and graphs": "_ir.ir _ir.graph _ir.module",
    "Tensors": "_ir.tensor _ir.variables _ir.spec",
    "Contexts": "_ir.context compat._paths.context",
    "Streams": "_ir.streams ops._transfers.host",
    "Remote and sharded storage": "_ir.remote_buffer _ir.remote_variables ops._transfers.remote",
    "Sessions": "session _program _runtime compat",
    "Replica groups": "_ir.grouping",
    "Collectives": "ops.collectives",
    "Calls, loops and branches": "ops._control",
    "Transforms": "transforms",
    "Arithmetic": "ops._math",
    "Logic": "ops._math.logic",
    "Reductions and sorting": "ops._math.reductions ops._math.row_reductions ops._indexing.sorting",
    "Shapes and slices": "ops._indexing.shape ops._indexing.slicing",
    "Indexing": "ops._indexing",
    "Activations, norms and losses": "ops._nn",
    "Images": "ops._nn.conv ops._nn.pooling ops._nn.resampling ops._nn.roi_align",
    "Random numbers": "ops._math.random compat._paths.random_seed",
    "Optimiser updates": "ops.var_updates",
    "Float8": "ops._math.float8 _ir.float8",
    "Utility ops": "ops._transfers.utility",
    "Custom ops": "ops._custom ops.utils _ir.node",
    "Tiles and locations": "_tiles _reports.tile_mapping _ir.locations",
    "Data types and host data": "dtypes _ir.host_data compat._paths.testing",
    "The built-in transformer": "models",
    "Planning": "planning",
    "PyTorch scripts": "torch",
    "Errors": "errors",
    "Addons: trees": "addons.dot_tree addons.named_tensors",
    "Addons: modules and graphs": """addons.module addons.variable_factory addons.graph
        addons.graph_cache""",
    "Addons: transforms": "addons.transforms addons.route_tensor addons.patterns",
    "Addons: remote buffers and shards": "addons.remote addons.rts addons.named_replica_grouping",
    "Addons: streams and sessions": """addons.streams addons.ops.streams addons.seed_variable
        addons.task_session""",
    "Addons: layers and the optimiser": "addons.layers addons.optimizers",
    "Addons: ops": "addons.ops",
    "Addons: helpers": "addons",
}
OTHER_TOPIC = "Checks and reports"


def public_modules() -> dict[str, ModuleType]:
    """By import path, in alphabetical order."""
    own = {"replicasim": replicasim, "replicasim.compat": replicasim.compat}
    own |= {"replicasim.models": models, "replicasim.planning": planning}
    own |= {"replicasim.torch": replicasim.torch}
    own |= {module.__name__: module for module in (addons, *_modules._public_modules(addons))}
    return dict(sorted((own | _modules.public_modules()).items()))


def exports(module: ModuleType) -> dict[str, Any]:
    """What `from module import *` gives, without modules."""
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    found = {name: getattr(module, name) for name in sorted(names)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def public_objects() -> dict[str, Any]:
    """Each export under its shortest path."""
    first: dict[tuple[str, int], tuple[str, Any]] = {}
    for home, module in sorted(public_modules().items(), key=lambda item: item[0].count(".")):
        for name, value in exports(module).items():
            path = f"{home}.{name}".removeprefix("replicasim.")
            first.setdefault((name, id(value)), (path, value))
    return dict(first.values())


def documented() -> Iterator[tuple[str, str, Any]]:
    """The topic, path and object of each function, class and member."""
    objects = public_objects()
    classes = [value for value in objects.values() if inspect.isclass(value)]
    for path, value in objects.items():
        if inspect.isfunction(value) or inspect.isclass(value):
            yield _topic(value), path, value
        if inspect.isclass(value):
            for name, member in _members(value, classes):
                yield _topic(value), f"{path}.{name}", member


def _members(cls: type, public: list[type]) -> Iterator[tuple[str, Any]]:
    """Its methods and properties, but not those that it takes from a class that is listed too."""
    bases = [base for base in cls.__mro__[1:] if base in public]
    for name, member in inspect.getmembers(cls):
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        ours = is_method and member.__module__.startswith("replicasim.")
        inherited = any(
            inspect.getattr_static(base, name, None) is inspect.getattr_static(cls, name, None)
            for base in bases
        )
        if name[0] != "_" and (ours or isinstance(member, property)) and not inherited:
            yield name, member


def _topic(value: Any) -> str:
    topics = {f"replicasim.{h}.": topic for topic, homes in TOPICS.items() for h in homes.split()}
    homes = [home for home in topics if f"{value.__module__}.".startswith(home)]
    return topics[max(homes, key=len)] if homes else OTHER_TOPIC


def contract(value: Any) -> str:
    """The first paragraph of the docstring on one line, or nothing if none was written."""
    text = (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)) or ""
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):
        return ""  # What `dataclass` makes up.
    return " ".join(text.split("\n\n")[0].split())


def _signature(path: str, value: Any) -> str:
    if isinstance(value, EnumType):
        return f"{path}.{{{', '.join(value.__members__)}}}"
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, Exception)):
        return path
    if (
        inspect.isclass(value)
        and inspect.ismethoddescriptor(value.__init__)
        and issubclass(value, dict)
    ):
        return path  # Python gives no signature for a dict's constructor.
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    if inspect.isclass(value) and (not parameters or any(p.name[0] == "_" for p in parameters)):
        return path  # Users are given these, or subclass them.
    text = f"{path}{inspect.Signature(parameters)}".replace("popxl.dtypes.", "")
    return re.sub(r"<(\w+\.\w+): \d+>", r"\1", text)  # An enum's member, without its number.


def _table(title: str, columns: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    cells = [[cell.replace("|", "\\|") for cell in row] for row in (columns, ("---",) * 2, *rows)]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in cells)


def page() -> str:
    rows = defaultdict(list)
    for topic, path, value in documented():
        rows[topic].append((f"`{_signature(path, value)}`", contract(value)))
    topics = [topic for topic in (*TOPICS, OTHER_TOPIC) if topic in rows]
    tables = [_table(topic, ("Name", "Contract"), rows[topic]) for topic in topics]

    values = defaultdict(list)
    for path, value in public_objects().items():
        if isinstance(value, replicasim.dtype):
            values["Dtypes"].append(f"`{path}`")
        elif not (inspect.isfunction(value) or inspect.isclass(value)):
            is_type = type(value).__module__ in ("typing", "types", "collections.abc")
            values["Types for annotations" if is_type else "Constants"].append(f"`{path}`")
    listed = [(kind, ", ".join(names)) for kind, names in values.items()]
    return "\n".join([INTRODUCTION, *tables, _table("Values", ("Kind", "Names"), listed)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
