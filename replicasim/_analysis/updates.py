"""How values bear on the variables: which go into an update, and which are made from a variable."""

from collections.abc import Iterator
from functools import cached_property

from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._program.program import VariableSlot
from replicasim._support.traversal import reached


class Updates:
    def __init__(self, ssa: SsaForm) -> None:
        self._ssa = ssa
        self._behind: dict[SsaValue, VariableSlot | None] = {}

    @cached_property
    def trained(self) -> dict[str, VariableSlot]:
        """The variables of several floats that the program writes, by name."""
        written = {value.view.buffer for value in self._ssa.all if value.step and value.view}
        return {
            slot.name: slot
            for slot in self._ssa.program.variables
            if slot.view.buffer in written and slot.name in self._ssa.fetched
            if slot.spec.dtype.is_floating_point and slot.spec.nelms > 1
        }

    @cached_property
    def feeding(self) -> set[SsaValue]:
        """Every value that a trained variable depends on."""
        return reached(self._ends(), lambda value: value.inputs)

    @cached_property
    def gradients(self) -> set[SsaValue]:
        """The values from which only the optimiser and collectives lead to a trained variable."""
        return reached(self._ends(), _element_for_element)

    @cached_property
    def learned(self) -> set[SsaValue]:
        """Every value that depends on a trained variable."""
        firsts = (v for v in self._ssa.all if v.variable and v.variable.name in self.trained)
        return reached(firsts, lambda value: value.users)

    def variable_behind(self, value: SsaValue) -> VariableSlot | None:
        """The variable that a value is a copy of, perhaps cast, cut or gathered."""
        way = []
        while value not in self._behind and value.inputs and _is_moved(value):
            way.append(value)
            value = value.inputs[0]
        slot = self._behind.get(value, value.variable)
        self._behind.update(dict.fromkeys(way, slot))
        return slot

    def _ends(self) -> list[SsaValue]:
        return [value for name in self.trained for value in self._ssa.fetched_by_role[name]]


def _is_moved(value: SsaValue) -> bool:
    if value.step is None or value.view is None:
        return True
    op, reads = value.step.op, value.reads
    is_cast = (
        op.elementwise and len(reads) == 1 and reads[0].spec.dtype is not value.view.spec.dtype
    )
    return is_cast or (op.moves_data and (len(reads) == 1 or op.remote_buffer is not None))


def _element_for_element(value: SsaValue) -> Iterator[SsaValue]:
    if value.step is None or value.view is None:
        yield from value.sides
        return
    op = value.step.op
    if op.over or op.remote_buffer or op.joins_along is not None:
        yield from value.inputs
    elif op.elementwise:
        size = value.view.spec.nelms
        yield from (given for view, given in value.operands if view.spec.nelms == size)
