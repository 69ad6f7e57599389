"""Running a module once, for its tests."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from replicasim import Ir, Session, Tensor, d2h_stream, dtypes, ops, variable
from replicasim._ir.tracing import bind_arguments
from replicasim._ir.variables import Variable
from replicasim._support.arrays import Array
from replicasim.addons.module import Module
from replicasim.addons.named_tensors import NamedTensors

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
        given = [prepared(value) for value in args]
        named = {name: prepared(value) for name, value in kwargs.items()}
        factories, graph = module.create_graph(*given, **named)
        variables = factories.init()
        # A graph's inputs are in the order of the parameters, however the arguments were passed.
        bound = bind_arguments(module, *given, **named)
        tensors = [t for t in (*bound.args, *bound.kwargs.values()) if isinstance(t, Tensor)]
        outputs = graph.bind(variables).call(*tensors)
        streams = [d2h_stream(t.shape, t.dtype) for t in outputs]
        for stream, t in zip(streams, outputs, strict=True):
            ops.host_store(stream, t)
    session = Session(ir)
    session.write_variables_data(weights(variables) if callable(weights) else weights or {})
    with session:
        results = session.run()
    return [results[stream] for stream in streams]


def ops_of_type(ops: Iterable[object], op_type: type) -> int:
    """How many of `ops` are instances of `op_type`."""
    return sum(isinstance(op, op_type) for op in ops)
