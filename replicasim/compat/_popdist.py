"""The names of `popdist` that PopXL programs use. An instance is a rank, with one replica."""

from replicasim._support import script_context
from replicasim.compat import _missing

# This makes it a package, so that `import popdist.X` gets an explanation too.
__path__: list[str] = []
__getattr__ = _missing.refusing("popdist")


def isPopdistEnvSet() -> bool:
    """Whether a launcher runs a copy of the script on each rank."""
    return script_context.current().instance is not None


def getInstanceIndex() -> int:
    instance = script_context.current().instance
    return instance.rank if instance else 0


def getNumInstances() -> int:
    instance = script_context.current().instance
    return instance.size if instance else 1


def getNumLocalReplicas() -> int:
    return 1


getNumTotalReplicas = getNumInstances
getReplicaIndexOffset = getInstanceIndex
