"""A random seed that lasts from run to run."""

from replicasim import dtypes
from replicasim._ir.context import _execution_context, context
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.locations import ExecutionContext
from replicasim._ir.node import apply_in_place
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Variable, variable
from replicasim.compat._paths.random_seed import create_seeds
from replicasim.ops._transfers.utility import Identity

__all__ = ["seed_variable"]


def seed_variable(
    seed: int, replica_grouping: ReplicaGrouping | None = None
) -> tuple[Variable, Tensor]:
    """A variable with a seed for each group, and this replica's seed in the main graph.

    By default each replica is its own group. A change in place to the seed shows in the variable.
    """
    grouping = replica_grouping or context.ir.replica_grouping(group_size=1)
    seeds = create_seeds(seed, replicas=grouping.num_groups)
    with context.main_graph, _execution_context(ExecutionContext.WeightsFromHostFragment):
        handle = variable(seeds, dtypes.uint32, "random_seed", replica_grouping=grouping)
        return handle, apply_in_place(Identity(), "seed", t=handle)
