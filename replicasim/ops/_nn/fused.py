"""The base of ops that give another op's gradient in one step."""

from typing import Any, NoReturn

from replicasim._ir.op import Op
from replicasim.errors import ProgramError


class FusedGradient(Op):
    """Differentiating it again is an error, since passing no gradient would be silently wrong."""

    def grad(self, *operands: Any, **_: Any) -> NoReturn:
        raise ProgramError("it is a gradient, and has no gradient of its own.")
