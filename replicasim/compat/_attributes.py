"""The private attributes of PopXL's classes that programs reach for."""

from functools import cached_property

from replicasim import Graph, Ir, ReplicaGrouping, Session, Tensor, dtype
from replicasim.compat import _session_options
from replicasim.compat._missing import MissingAttribute
from replicasim.ops._control.call import CallSiteInfo
from replicasim.transforms import GradGraphInfo

_MISSING = {
    CallSiteInfo: ["_op"],
    GradGraphInfo: ["_from_pb"],
    Graph: ["_pb_graph", "_from_pb"],
    Ir: ["_from_pb"],
    ReplicaGrouping: ["_pb_replica_grouping"],
    Session: ["_pb_session"],
    Tensor: ["_pb_tensor", "_from_pb_tensor"],
    dtype: ["_pb_dtype"],
}


def attach() -> None:
    popart_ir = cached_property(_session_options.PopartIr)
    popart_ir.__set_name__(Ir, "_pb_ir")
    Ir._pb_ir = popart_ir  # type: ignore[attr-defined]
    Ir.replication_factor = _session_options.replication_factor  # type: ignore[method-assign]
    for owner, names in _MISSING.items():
        for name in names:
            setattr(owner, name, MissingAttribute(f"{owner.__name__}.{name}"))
