"""The host's handle on a running program."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from replicasim._ir import dot
from replicasim._ir.ir import Ir
from replicasim._ir.streams import DeviceToHostStream, HostToDeviceStream
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant, Variable
from replicasim._passes.pipeline import Compiled, compile_ir
from replicasim._program.options import Options
from replicasim._runtime.control.locks import lock_of
from replicasim._runtime.host.attachment import Attachment
from replicasim._runtime.host.streams import Arrays, HostStreams
from replicasim._runtime.host.variables import (
    HostVariables,
    checked_data,
    host_value,
    set_host_copies,
)
from replicasim._runtime.launch.start import check_launchable
from replicasim._support import script_context
from replicasim._support.arrays import Array, Shape
from replicasim._support.garbage import collector_paused

__all__ = ["Session", "d2hStreamBufferMaps", "h2dStreamBufferMaps"]

h2dStreamBufferMaps = Mapping[HostToDeviceStream, Any]
d2hStreamBufferMaps = Mapping[DeviceToHostStream, Array]

_DEVICES = ("cpu", "ipu_model", "ipu_hw")
# The chips and systems that PopXL compiles for by name, such as "ipu21", "C600" or "IPU-POD16".
_SYSTEM = re.compile(r"(ipu\d+|c\d+|(ipu-|bow-)?(pod|m)-?\d+(-da)?|bow-\d+)(:.+)?", re.IGNORECASE)


def _check_device(device: object) -> None:
    named = isinstance(device, str) and (device in _DEVICES or _SYSTEM.fullmatch(device))
    if not named and not hasattr(device, "isAttached"):
        raise ValueError(
            f"There is no device {device!r}. Choose from {_DEVICES}, "
            "or name a system, such as 'ipu21' or 'IPU-POD16'."
        )


def _compile(ir: Ir, options: Options | Mapping[str, Any] | None) -> Compiled:
    """The Ir's PopART switches override these options, and a command's flags override both."""
    if not isinstance(ir, Ir):
        raise TypeError(f"Expected an Ir, not {ir!r}.")
    own = options if isinstance(options, Options) else Options(**(options or {}))
    overrides = script_context.current().overrides
    return compile_ir(ir, replace(own._switched(ir._settings), **overrides))


class Session:
    """Compiles an Ir, and inside `with session:` runs it on its replicas.

    Every `device_desc` means this machine's CPUs. Entering copies the variables to the replicas;
    leaving copies them back, unless `weights_to_host_on_exit` is false or an exception is passing.
    Threads may share a session: their calls take turns.
    """

    def __init__(
        self,
        ir: Ir,
        device_desc: str = "cpu",
        weights_to_host_on_exit: bool = True,
        *,
        options: Options | Mapping[str, Any] | None = None,
    ) -> None:
        _check_device(device_desc)
        self.__compile(ir, options)
        self.ir_ = ir
        self.weights_to_host_on_exit = weights_to_host_on_exit
        self.__attachment: Attachment | None = None
        # For each open `with`, whether the session was attached before it. Programs pop it.
        self._was_attached_stack: list[bool] = []
        if getattr(device_desc, "isAttached", False):
            self.__attach()

    # The stages that a run does not need are freed before the collector could scan them.
    @collector_paused()
    def __compile(self, ir: Ir, options: Options | Mapping[str, Any] | None) -> None:
        compiled = _compile(ir, options)
        dot.write_if_enabled(ir, "Final")
        for hook in script_context.current().on_session:
            hook(ir, compiled)
        check_launchable(ir.replication_factor)
        ir._has_session = True
        # Mangled, since programs subclass Session and choose attribute names freely.
        self.__program = compiled.executable
        self.__streams = HostStreams(ir, compiled.program)
        self.__variables = HostVariables(ir, compiled.program)

    @property
    def ir(self) -> Ir:
        """The Ir that was compiled."""
        return self.ir_

    @property
    def is_attached(self) -> bool:
        """Whether replicas hold the program, as they do inside `with session:`."""
        return self.__attachment is not None

    def __enter__(self) -> Self:
        with self.__turn():
            was_attached = self.__attachment is not None
            if not was_attached:
                self.__attach()
            self._was_attached_stack.append(was_attached)
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self.__turn():
            if self._was_attached_stack.pop() or not (attachment := self.__attachment):
                return
            try:
                if (
                    exc_type is None
                    and self.weights_to_host_on_exit
                    and attachment.fetches_at_exit()
                ):
                    self.weights_to_host()
            finally:
                self._detach_from_replicas(exc_value)

    def _detach_from_replicas(self, cause: BaseException | None = None) -> None:
        """Free the replicas without fetching the weights."""
        with self.__turn():
            attachment, self.__attachment = self.__attachment, None
            if attachment:
                attachment.close(cause)

    def __turn(self) -> AbstractContextManager[object]:
        # `lock_of(self)` would fail for a subclass that is unhashable.
        return lock_of(self.__streams)

    def __attach(self) -> None:
        self.__attachment = Attachment(self.ir_, self.__program, self.__streams, self.__variables)
        try:
            self.weights_from_host()
        except BaseException as error:
            self._detach_from_replicas(error)
            raise

    def __attached(self) -> Attachment:
        if self.__attachment is None:
            raise ValueError("The session is not attached. Do this inside `with session:`.")
        return self.__attachment

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, Array]:
        """Run the main graph once on every replica, and return each output stream's data.

        A stream's array has leading axes for the host transfers and for the replicas, each only if
        there are several.
        """
        outputs = self.__streams.new_outputs()
        self.__run(inputs, outputs, downcast_inputs)
        return outputs

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """As `run`, but fills the caller's arrays, such as those from `create_host_outputs`."""
        self.__run(inputs, outputs or {}, downcast_inputs, check_outputs=True)

    def __run(
        self, inputs: Arrays | None, outputs: Arrays, downcast: bool, check_outputs: bool = False
    ) -> None:
        with self.__turn():
            attachment = self.__attached()
            converted = self.__streams.converted_inputs(inputs or {}, downcast)
            if check_outputs:
                outputs = self.__streams.checked_outputs(outputs)
            attachment.run(converted, outputs)
            for hook in script_context.current().on_run:
                hook(self, converted, outputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, Array]:
        """An uninitialised array for each output stream."""
        return self.__streams.new_outputs()

    def expected_inputs(self) -> set[HostToDeviceStream]:
        """The streams that a run needs data for."""
        return {s for s in self.__streams.inputs if isinstance(s, HostToDeviceStream)}

    def weights_from_host(self) -> None:
        """Copy every variable to the replicas, discarding updates that were not fetched.

        This also recovers from a failed run.
        """
        with self.__turn():
            self.__attached().push()

    def weights_to_host(self) -> None:
        """Copy every variable back from the replicas."""
        with self.__turn():
            self.__attached().fetch()

    def get_tensor_data(self, tensor: Tensor) -> Array:
        """A variable's or constant's value. Later fetches and writes show through a variable's."""
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        """As `get_tensor_data`, for several tensors."""
        readable = []
        for t in tensors:
            if not isinstance(t, Variable | Constant):
                raise TypeError(
                    f"Tensor {getattr(t, 'id', t)} is not of type Constant or Variable."
                )
            self.__check_own(t)
            readable.append(t)
        variables = [t for t in readable if isinstance(t, Variable)]
        with self.__turn():
            if self.__attachment and self.__attachment.must_fetch(variables):
                self.weights_to_host()
            return {
                t: host_value(t) if isinstance(t, Variable) else t._data.copy() for t in readable
            }

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        """Set a variable, on the host and, if attached, on the replicas. The data is not cast."""
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, Any]) -> None:
        """As `write_variable_data`, for several. Other variables keep their unfetched updates."""
        arrays = {variable: checked_data(variable, data) for variable, data in tensors.items()}
        for variable in arrays:
            self.__check_own(variable)
        # An array may be another variable's live host copy, as in a swap.
        arrays = {v: array.copy() if len(arrays) > 1 else array for v, array in arrays.items()}
        with self.__turn():
            if self.__attachment:
                self.__attachment.write(arrays)
            else:
                set_host_copies(self.ir_, arrays)

    def __check_own(self, t: Tensor) -> None:
        if t.ir is not self.ir_:
            raise ValueError(f"{t} belongs to another Ir than this session's.")

    # Private in PopXL too, but its tutorials and tests call them.

    def _full_input_shape(self, shape: Sequence[int]) -> Shape:
        return self.__streams.full_shape(shape)

    def _validate_run_inputs(self, inputs: h2dStreamBufferMaps) -> None:
        self.__streams.check(inputs, self.__streams.inputs, "input")

    def _validate_run_outputs(self, outputs: d2hStreamBufferMaps) -> None:
        self.__streams.check(outputs, self.__streams.outputs, "output")
