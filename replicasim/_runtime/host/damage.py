"""What an unfinished run may have left wrong on the replicas."""

from dataclasses import dataclass

from replicasim._ir.variables import Variable
from replicasim._support.words import first_few
from replicasim.errors import CorruptStateError


@dataclass
class Damage:
    cause: str
    # The variables that the program writes, except any that the user has written since.
    variables: set[Variable]

    def __str__(self) -> str:
        names = sorted(f"'{variable.name}'" for variable in self.variables)
        what = first_few(names, 3) or "the remote buffers"
        return f"A failed run may have left {what} half updated or unequal on the replicas"

    def error(self) -> CorruptStateError:
        return CorruptStateError(
            f"{self}.\n  The failure: {self.cause}\n"
            "  Go back to the values last fetched with session.weights_from_host(), or load a "
            "checkpoint with session.write_variables_data()."
        )
