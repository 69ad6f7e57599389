"""A side's end of the line to the harness: sleep, take a timed turn, and sleep again."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from multiprocessing.connection import Client
from typing import Any, NamedTuple

# Does the work once. Its result, such as the loss, must agree between the sides.
Step = Callable[[], float]


class Request(NamedTuple):
    case: Any
    steps: int
    # An untimed step first wakes every rank, brings them into step and refills the caches.
    warm_up: bool = True


class Turn(NamedTuple):
    seconds_a_step: float
    result: float


def serve(prepare: Callable[[Any], AbstractContextManager[Step]]) -> None:
    """Take turns until the harness hangs up. A case stays prepared until another is asked for.

    Every rank has a line of its own, so none waits inside MPI, where it would spin.
    """
    with Client(sys.argv[1]) as line, ExitStack() as prepared:
        case = None
        while True:
            try:
                request = line.recv()
            except EOFError:
                return
            if request.case != case:
                prepared.close()
                case, step = request.case, prepared.enter_context(prepare(request.case))
            if request.warm_up:
                step()
            start = time.perf_counter()
            for _ in range(request.steps):
                result = step()
            line.send(Turn((time.perf_counter() - start) / request.steps, float(result)))
