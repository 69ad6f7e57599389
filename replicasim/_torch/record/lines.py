"""The user's line for each op. An op of the backward pass gets that of its forward op."""

import sys
from types import FrameType

from replicasim._support.source import Source, TracedSource, is_own, of_gradient, user_line
from replicasim._torch import private


class Lines:
    def __init__(self) -> None:
        self._of_nodes: dict[int, TracedSource] = {}
        self._known: dict[tuple[tuple[Source, int], ...], TracedSource] = {}

    def here(self) -> TracedSource:
        stack: list[tuple[Source, int]] = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            code = frame.f_code
            # A hook or a hand-written gradient has a line of its own.
            if code is private.BACKWARD_CODE and not stack:
                node = private.running_node()
                if node is not None and node in self._of_nodes:
                    return self._of_nodes[node]
            if is_own(file := code.co_filename):
                stack.append((Source(file, frame.f_lineno), frame.f_lasti))
            frame = frame.f_back
        source = self._traced(tuple(stack) or ((user_line(), 0),))
        # Autograd makes an op's node just before the op runs.
        if (node := private.newest_node()) not in self._of_nodes:
            gradient = of_gradient(source)
            assert isinstance(gradient, TracedSource)
            self._of_nodes[node] = gradient
        return source

    def _traced(self, stack: tuple[tuple[Source, int], ...]) -> TracedSource:
        if stack not in self._known:
            self._known[stack] = TracedSource(*stack[0][0])
            self._known[stack].stack = stack
        return self._known[stack]
