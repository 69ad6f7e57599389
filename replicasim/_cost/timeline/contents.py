"""What each buffer holds, judged by how the program uses it and never by its name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

from replicasim._program.program import Program, Step, executions
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim._support.traversal import nearest_first, reached


class Content(IntEnum):
    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    # And all else, such as inputs, masks and a cache of keys and values.
    ACTIVATIONS = 3


def contents(program: Program, is_product: Callable[[Step], bool]) -> dict[Buffer, Content]:
    """The buffers of one role that hold something other than activations."""
    return _Uses(program, is_product).contents()


def _passes_on(step: Step) -> bool:
    """Whether its result is the same kind of thing as its inputs, as that of a cast or sum is."""
    op = step.op
    tensors = sum(view.spec.nelms > 1 for view in step.inputs)
    is_move = op.packs or (op.moves_data and tensors < 2)
    return bool(op.elementwise or op.over or op.remote_buffer or is_move)


def _is_as_large(step: Step, x: View) -> bool:
    """Whether an input is not just a factor or a bias of the result."""
    op = step.op
    return (
        bool(op.over or op.remote_buffer or op.packs) or x.spec.nelms >= step.outputs[0].spec.nelms
    )


class _Uses:
    def __init__(self, program: Program, is_product: Callable[[Step], bool]) -> None:
        self._is_product = is_product
        # The steps as they were before any were joined, and how often each runs.
        leaves = ((step, times) for step, times in executions(program.run) if not step.blocks)
        self._times = {member: times for step, times in leaves for member in step.merged or (step,)}
        self._position = {step: position for position, step in enumerate(self._times)}
        self._readers: defaultdict[Buffer, list[Step]] = defaultdict(list)
        self._writers: defaultdict[Buffer, list[Step]] = defaultdict(list)
        for step in self._times:
            for buffer in {view.buffer for view in step.inputs}:
                self._readers[buffer].append(step)
            for view in step.outputs:
                self._writers[view.buffer].append(step)
        used = (*(slot.view.buffer for slot in program.variables), *self._readers, *self._writers)
        lasting = (Lifetime.PERSISTENT, Lifetime.REMOTE)
        self._variables = [buffer for buffer in dict.fromkeys(used) if buffer.lifetime in lasting]

    def contents(self) -> dict[Buffer, Content]:
        found = self._of_variables()
        masters = self._masters([v for v, content in found.items() if content is Content.WEIGHTS])
        for buffer, readers in self._readers.items():
            if buffer.lifetime is Lifetime.CONSTANT and any(map(self._is_product, readers)):
                found[buffer] = Content.WEIGHTS
        self._follow_copies(found)
        self._follow_updates(found)
        return found | dict.fromkeys(masters, Content.OPTIMIZER)

    def _of_variables(self) -> dict[Buffer, Content]:
        """A variable is a weight, unless the run only uses it to keep a tally for a weight."""
        tallies = {v for v in self._variables if self._writers[v] and self._only_renews(v, v)}
        weights = [v for v in self._variables if v not in tallies]
        # A tally that the program makes no use of is what it is there to train.
        for tally in tallies:
            if not any(self._is_product(s) or s.op.effect for s in self._readers[tally]):
                weights += [tally] * (not self._reaches_another_variable(tally))
        sources = self._sources(weights)
        found = dict.fromkeys(weights, Content.WEIGHTS)
        for tally in (tallies & sources).difference(weights):
            is_cleared = any(
                all(view.buffer.lifetime is Lifetime.CONSTANT for view in step.inputs)
                for step in self._writers[tally]
            )
            found[tally] = Content.GRADIENTS if is_cleared else Content.OPTIMIZER
        return found

    def _early_readers(self, buffer: Buffer) -> list[Step]:
        """The steps that read the value that a buffer starts with, before it is changed."""
        changes = self._writers[buffer][buffer.lifetime is Lifetime.TEMPORARY :]
        end = self._position[changes[0]] if changes else len(self._position)
        return [step for step in self._readers[buffer] if self._position[step] < end]

    def _only_renews(self, buffer: Buffer, variable: Buffer) -> bool:
        """Whether the first value of `buffer` serves only to make the variable's next one."""
        while readers := self._early_readers(buffer):
            if any(view.buffer is variable for step in readers for view in step.outputs):
                return len(self._writers[buffer]) == 1 and self._is_sum(buffer)
            if len(readers) > 1 or not (_passes_on(readers[0]) and readers[0].outputs):
                return False
            if self._writers[buffer := readers[0].outputs[0].buffer][0] is not readers[0]:
                return False
        return True

    def _is_sum(self, buffer: Buffer) -> bool:
        return self._writers[buffer][0].op.elementwise

    def _reaches_another_variable(self, variable: Buffer) -> bool:
        def results(buffer: Buffer) -> Iterator[Buffer]:
            return (view.buffer for step in self._readers[buffer] for view in step.outputs)

        later = nearest_first([variable], results)
        return any(b is not variable and b.lifetime is not Lifetime.TEMPORARY for b in later)

    def _sources(self, buffers: Iterable[Buffer]) -> set[Buffer]:
        """The buffers on which the new values of these depend."""
        return reached(buffers, lambda b: (x.buffer for s in self._writers[b] for x in s.inputs))

    def _masters(self, weights: Iterable[Buffer]) -> list[Buffer]:
        """Trained weights of which the model sees only a narrower copy, made once in a run.

        If copies are made again and again, as under ZeRO 3, the variables are the only weights.
        """
        masters = []
        for weight in (w for w in weights if self._writers[w]):
            readers = self._early_readers(weight)
            casts = [step for step in readers if _narrows(step)]
            if sum(self._times[step] for step in casts) > 1:
                return []
            masters += [weight] * bool(casts and casts == readers[:1])
        return masters

    def _follow_copies(self, found: dict[Buffer, Content]) -> None:
        """What is made from a weight alone is a weight, as a gathered or cast one is.

        What is made from the optimiser's state, element by element, belongs to the optimiser.
        """
        for step in self._times:
            if len(step.outputs) != 1 or (out := step.outputs[0].buffer) in found:
                continue
            if out.lifetime is not Lifetime.TEMPORARY or self._writers[out][0] is not step:
                continue
            kinds = [
                found.get(x.buffer) if _is_as_large(step, x) else None
                for x in step.inputs
                if x.spec.nelms > 1 or len(step.inputs) == 1
            ]
            if kinds and _passes_on(step):
                if Content.OPTIMIZER in kinds:
                    found[out] = Content.OPTIMIZER
                elif kinds[0] is not None and len(set(kinds)) == 1:
                    found[out] = kinds[0]

    def _follow_updates(self, found: dict[Buffer, Content]) -> None:
        """Gradients are what reaches an update element by element, back to a product or a sum."""
        pending = list(found)
        while pending:
            for step in filter(_passes_on, self._writers[pending.pop()]):
                for x in step.inputs:
                    is_new = x.buffer not in found and x.buffer.lifetime is Lifetime.TEMPORARY
                    if is_new and _is_as_large(step, x):
                        found[x.buffer] = Content.GRADIENTS
                        pending.append(x.buffer)


def _narrows(step: Step) -> bool:
    if not (step.op.elementwise and len(step.inputs) == len(step.outputs) == 1):
        return False
    return step.outputs[0].spec.nbytes < step.inputs[0].spec.nbytes
