"""`ir._pb_ir`, through which PopXL programs reach PopART's session options."""

from typing import Any, NoReturn

from replicasim._ir.ir import Ir
from replicasim.compat import _missing, _popart
from replicasim.compat._bindings import PopartGraph
from replicasim.compat._nested_options import ACTING, Group, acting_group

# The options that change what a program does, and their names in `Ir._settings`.
_SETTINGS = {
    "throwIfLog2ScaleTensorNotInRange": "check_float8_scale",
    "groupNormStridedChannelGrouping": "strided_channel_groups",
    "partialsTypeMatMuls": "matmul_partials",
    "dotChecks": "dot_checks",
    "logDir": "log_dir",
}
_REPLICA_COUNTS = (
    "replicatedGraphCount",
    "enableDistributedReplicatedGraphs",
    "globalReplicationFactor",
)


class SessionOptions:
    """An Ir's options. Most tune Graphcore's compiler, so any name may be set, to no effect."""

    _ir: Ir
    replicatedGraphCount: int
    enableDistributedReplicatedGraphs: bool
    globalReplicationFactor: int

    def __init__(self, ir: Ir) -> None:
        instance = ir._instance
        vars(self).update(
            _ir=ir,
            replicatedGraphCount=ir.instance_replication_factor,
            enableDistributedReplicatedGraphs=instance is not None,
            globalReplicationFactor=instance.size if instance else 1,
            globalReplicaOffset=instance.rank if instance else 0,
            aliasZeroCopy=True,
            cachePath="session_cache",
            constantWeights=False,
            convolutionOptions={},
            enableEngineCaching=False,
            enableExplicitMainLoops=True,
            enableInplaceAmbiguityChecking=True,
            engineOptions={},
            explicitRecomputation=True,
            gclOptions={},
            matmulOptions={},
            numIOTiles=0,
            reportOptions={},
            useHostCopyOps=True,
            virtualGraphMode=_popart.VirtualGraphMode.Manual,
            **{name: acting_group(name, ir._settings) for name in ACTING},
        )

    def __getattr__(self, name: str) -> Any:
        if name.endswith("Settings"):
            return vars(self).setdefault(name, Group())
        if name not in _SETTINGS:
            _missing.refuse(f"the session option {name}")
        return getattr(self._ir._settings, _SETTINGS[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            setattr(self._ir._settings, _SETTINGS[name], value)
            return
        if name in ACTING:
            value = acting_group(name, self._ir._settings, like=value)
        if name in _REPLICA_COUNTS:
            options = vars(self) | {name: value}
            own, distributed, total = (options[count] for count in _REPLICA_COUNTS)
            _set_replicas(self._ir, total if distributed else own)
        vars(self)[name] = value


class PopartIr:
    def __init__(self, ir: Ir) -> None:
        self._ir, self._options = ir, SessionOptions(ir)

    def getSessionOptions(self) -> SessionOptions:
        return self._options

    def getAllGraphs(self) -> list[PopartGraph]:
        return [PopartGraph(graph) for graph in self._ir._graphs.values()]

    def setPatterns(self, patterns: object) -> None:
        """Does nothing. No op here needs a rewrite before it can run."""

    def applyPreAliasPatterns(self, graph: PopartGraph) -> None:
        """Does nothing, as `setPatterns`."""

    def logIr(self) -> None:
        """Does nothing. `Ir.dot_checkpoint` writes the graphs."""

    def __getattr__(self, name: str) -> NoReturn:
        _missing.refuse(f"Ir._pb_ir.{name}")


_core_replication_factor: Any = vars(Ir)["replication_factor"]
_set_replicas = _core_replication_factor.fset


def _set_own_replicas(ir: Ir, replicas: int) -> None:
    _set_replicas(ir, replicas)
    if "_pb_ir" in vars(ir) and not ir._instance:
        vars(ir)["_pb_ir"].getSessionOptions().replicatedGraphCount = replicas


# As in PopXL, setting it leaves a global count that was given in the options in force.
replication_factor = _core_replication_factor.setter(_set_own_replicas)
