"""Layers that declare their variables as they are built."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Self

from replicasim import dtypes
from replicasim._ir import module
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.tensor import Tensor
from replicasim._support.choices import check_choice
from replicasim.addons._gradient_records import GradientRecords
from replicasim.addons._hand_written import Backward, ForwardAux, NoVariableGradients
from replicasim.addons._initial_values import Source
from replicasim.addons._module_graphs import ModuleCall, Selection, build_graph, unpacked
from replicasim.addons._module_state import ModuleState
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    _shard_count,
)

__all__ = ["Module"]

_ON_INLINING = ("error", "warning", "none")


class Module(module.Module):
    """A layer whose `build` adds ops and declares variables. Modules in attributes are children.

    With `cache`, matching arguments give the same graph again. `grad_inlining_error` says what
    happens if a module with a `build_grad` is called directly, which loses that gradient.
    """

    def __init__(self, cache: object = False, grad_inlining_error: str = "error") -> None:
        check_choice("grad_inlining_error", grad_inlining_error, _ON_INLINING)
        if cache and self.implements_grad_graph:
            raise ValueError(f"{type(self).__name__} has a build_grad, so it cannot use a cache.")
        self._module_state.cache = {} if cache else None
        self._module_state.grad_inlining_error = grad_inlining_error

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        build = inspect.getattr_static(cls, "build")
        if not inspect.isfunction(build) or getattr(build, "_scoped", None) is build:
            return

        @functools.wraps(build)
        def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            with self._module_state.building():
                return build(self, *args, **kwargs)

        vars(scoped)["_scoped"] = scoped
        if build is not module.Module.build:
            cls.build = scoped  # type: ignore[method-assign,assignment]

    # Made on first use, since a subclass need not call `__init__`.
    @functools.cached_property
    def _module_state(self) -> ModuleState:
        return ModuleState()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        action = self._module_state.grad_inlining_error
        if self.implements_grad_graph and action != "none":
            message = (
                f"{type(self).__name__} is called directly, so its build_grad will not be used. "
                "Call it with self.call_module(module)(...), or pass grad_inlining_error='none'."
            )
            if action == "error":
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=2)
        return self.build(*args, **kwargs)

    def create_graph(
        self, /, *args: Any, **kwargs: Any
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """The factories of the module's variables, and a graph that takes those by name.

        The arguments are as for `Ir.create_graph`. The variables' inputs follow theirs.
        """
        return unpacked(self, build_graph(self, args, kwargs))

    def add_variable_input(
        self,
        name: str,
        data_iter: Source,
        dtype: dtypes.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        overwrite: bool = False,
        *,
        shape: Iterable[int] | None = None,
    ) -> Tensor:
        """Declare a variable at the path `name`, and return its input. See `VariableFactory`."""
        factory = VariableFactory(
            data_iter, dtype, str(name), by_ref, replica_grouping, shape=shape
        )
        return self._module_state.declare(name, factory, overwrite)

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: Source,
        dtype: dtypes.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int | None = None,
        *,
        shape: Iterable[int] | None = None,
    ) -> Tensor:
        """As `add_variable_input`, for a shard of each value: by default over the whole group."""
        shards = _shard_count(replica_grouping, shard_over)
        factory = VariableFactory(
            data_iter, dtype, str(name), by_ref, replica_grouping, shards, shape=shape
        )
        return self._module_state.declare(name, factory)

    def add_variable_factory(self, variable_f: VariableFactory, name: str | None = None) -> Tensor:
        """As `add_variable_input`, for a factory that exists. The default name is its own."""
        path = variable_f.name if name is None else name
        if path is None:
            raise ValueError("The factory has no name, so add_variable_factory needs one.")
        return self._module_state.declare(path, variable_f)

    def add_variable_inputs(
        self, name: str | int, variable_f: NamedVariableFactories, overwrite: bool = False
    ) -> NamedTensors:
        """Declare new variables from a tree of factories under `name`, and return their inputs."""
        return self._module_state.declare_tree(name, variable_f, overwrite)

    def set_name_scope(self, name: str | None) -> None:
        """Have `build` run in this name scope. A child's is the name of its attribute."""
        self._module_state.scope = name

    @classmethod
    def from_list(cls, sub_modules: Iterable[Module]) -> Self:
        """A module that can be iterated, whose children are named "0", "1" and so on."""
        self = cls()
        self._module_state.is_list = True
        for index, child in enumerate(sub_modules):
            setattr(self, str(index), child)
        return self

    @classmethod
    def from_variable_factories(cls, inputs: Iterable[VariableFactory]) -> Self:
        """A module whose attributes "0", "1" and so on are new inputs of the current graph."""
        self = cls()
        for index, factory in enumerate(inputs):
            setattr(self, str(index), self.add_variable_factory(factory, str(index)))
        return self

    def get(self, key: str | int) -> Any:
        """The attribute `str(key)`."""
        return getattr(self, str(key))

    def __getitem__(self, key: str | int) -> Any:
        return self.get(key)

    def __iter__(self) -> Iterator[Module]:
        if not self._module_state.is_list:
            raise AttributeError("Only a module from Module.from_list can be iterated.")
        return map(self.get, sorted(filter(str.isdecimal, self._module_state.children), key=int))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self._module_state.adopt(name, value._module_state)
        else:
            self._module_state.disown(name)
        super().__setattr__(name, value)

    def build_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Override it to turn the outputs' gradients into the inputs', by hand.

        It returns those of the required inputs that are not variables, puts the variables' in
        `var_grad`, and finds in `aux` what `build` stored there.
        """
        raise NotImplementedError(f"{type(self).__name__} has no `build_grad` method.")

    @property
    def implements_grad_graph(self) -> bool:
        """Whether the class overrides `build_grad`."""
        return type(self).build_grad is not Module.build_grad

    @property
    def aux(self) -> MutableMapping[Any, Any]:
        """Tensors and other values that `build` stores, and that only `build_grad` can read."""
        state = self._module_state
        return state.backward.aux if state.backward else ForwardAux(state.part.aux)

    @property
    def var_grad(self) -> MutableMapping[str, Tensor]:
        """Where `build_grad` stores each variable's gradient, by the variable's path."""
        backward = self._module_state.backward
        return backward.var_grad if backward else NoVariableGradients()

    @property
    def called_graphs_grad_info(self) -> GradientRecords:
        """The gradient graphs of what the current graph calls. `add(fwd, grad)` records one."""
        return self._module_state.records

    def create_grad_graph(
        self,
        fwd_graph: GraphWithNamedArgs,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
    ) -> GraphWithNamedArgs:
        """The graph of `build_grad`. The forward graph gains an output for each `aux` tensor."""
        if not self.implements_grad_graph:
            self.build_grad()
        state = self._module_state
        state.backward = Backward(self.build_grad, fwd_graph, grads_provided, grads_required)
        try:
            return GraphWithNamedArgs.from_grad_graph(state.backward.build())
        finally:
            state.backward = None

    def call_module(
        self,
        module: Module,
        name: str | None = None,
        autodiff: str = "auto",
        grads_provided: Selection | None = None,
        grads_required: Selection | None = None,
    ) -> Callable[..., tuple[Tensor, ...]]:
        """A function that calls `module` as a graph of its own, and records its gradient graph.

        The variables are added under `name`. `autodiff` is a method of
        `GraphWithNamedArgs.autodiff`, or "none". The last two pick tensors from the new graph.
        """
        name = type(module).__name__ if name is None else name
        return ModuleCall(self, module, name, autodiff, grads_provided, grads_required)
