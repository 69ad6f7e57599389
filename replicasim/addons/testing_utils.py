"""Running a module once, for its tests."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from replicasim import Ir, Session, dtypes, variable
from replicasim._ir.variables import Variable
from replicasim._support.arrays import Array
from replicasim.addons.graph_cache import tensor_arguments
from replicasim.addons.module import Module
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.ops.streams import host_store

__all__ = ["TensorInput", "ops_of_type", "run_module"]

_Weights = Mapping[Variable, Any]


@dataclass
class TensorInput:
    """An argument of `run_module` that becomes a variable."""

    data: Any
    dtype: dtypes.dtype | None = None


def run_module(
    module: Module,
    *args: Any,
    weights: _Weights | Callable[[NamedTensors], _Weights] | None = None,
    **kwargs: Any,
) -> list[Array]:
    """The outputs of one run of a module on one replica. The arguments are for its `build`.

    `weights` are written before the run. A function is given the module's variables.
    """

    def prepared(value: Any) -> Any:
        return variable(value.data, value.dtype) if isinstance(value, TensorInput) else value

    ir = Ir()
    with ir.main_graph:
        given = tuple(map(prepared, args))
        named = {name: prepared(value) for name, value in kwargs.items()}
        factories, graph = module.create_graph(*given, **named)
        variables = factories.init()
        outputs = graph.bind(variables).call(tensor_arguments(module, given, named))
        streams = [host_store(t) for t in outputs]
    session = Session(ir)
    session.write_variables_data(weights(variables) if callable(weights) else weights or {})
    with session:
        results = session.run()
    return [results[stream] for stream in streams]


def ops_of_type(ops: Iterable[object], op_type: type) -> int:
    """How many of `ops` are instances of `op_type`."""
    return sum(isinstance(op, op_type) for op in ops)
