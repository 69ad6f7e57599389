"""The private attributes of PopXL's classes that programs reach for."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from replicasim import Graph, Ir, ReplicaGrouping, Session, Tensor, dtype
from replicasim._ir.context import Context
from replicasim.compat import _bindings, _devices, _session_options
from replicasim.compat._missing import MissingAttribute
from replicasim.ops._control.call import CallSiteInfo
from replicasim.transforms import GradGraphInfo

_MISSING = {
    CallSiteInfo: ["_op"],
    GradGraphInfo: ["_from_pb"],
    Graph: ["_from_pb"],
    Ir: ["_from_pb"],
    ReplicaGrouping: ["_pb_replica_grouping"],
    Tensor: ["_pb_tensor"],
    dtype: ["_pb_dtype"],
}
# Objects of PopART, each made from its owner on first use. An instance may set its own.
_OBJECTS: dict[type, dict[str, Callable[[Any], object]]] = {
    Graph: {"_pb_graph": _bindings.PopartGraph},
    Ir: {"_pb_ir": _session_options.PopartIr},
    Session: {"_device": _devices.SessionDevice, "_pb_session": _devices.PopartSession},
}
_MEMBERS: dict[type, dict[str, object]] = {
    Context: {"_get_op_settings": lambda _, name: None, "_op_created": lambda _, op: None},
    Graph: {"_create_tensor_id": lambda graph, name: graph._unique_name(name or "t")},
    Session: {"_set_device": _devices.set_device},
    # The stand-ins for C++ ops give our own tensors.
    Tensor: {"_from_pb_tensor": staticmethod(lambda t: t)},
}


def attach() -> None:
    for owner, objects in _OBJECTS.items():
        for name, make in objects.items():
            setattr(owner, name, cached_property(make))
            vars(owner)[name].__set_name__(owner, name)
    for owner, members in _MEMBERS.items():
        for name, member in members.items():
            setattr(owner, name, member)
    Ir.replication_factor = _session_options.replication_factor  # type: ignore[method-assign]
    for owner, names in _MISSING.items():
        for name in names:
            setattr(owner, name, MissingAttribute(f"{owner.__name__}.{name}"))
