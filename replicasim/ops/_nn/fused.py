"""The base of ops that give another op's gradient in one step."""

from typing import Any, NoReturn

from replicasim._ir.op import Op
from replicasim._ir.terms import linear_in_first
from replicasim.errors import ProgramError


class FusedGradient(Op):
    """Differentiating it again is an error, since passing no gradient would be silently wrong."""

    def grad(self, *operands: Any, **_: Any) -> NoReturn:
        raise ProgramError("it is a gradient, and has no gradient of its own.")

    # A gradient is linear in its first input, the gradient of the result.
    terms = linear_in_first
