"""What training and prediction share: an Ir, its options, and the session that runs it."""

import math
import sys
from types import TracebackType
from typing import Any, Self

import numpy as np

import replicasim as rs
from replicasim._support.arrays import Array
from replicasim.models._errors import ModelError
from replicasim.models._parameters import parameters_of
from replicasim.models._plan import Mesh


class ModelProgram:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._session: rs.Session | None = None

    @property
    def ir(self) -> rs.Ir:
        """The program. Compile it with `options`."""
        return self._mesh.ir

    @property
    def options(self) -> rs.Options:
        """Options that keep the order written, and give each part's weights one call."""
        # Larger calls would leave the gradients' sums nothing to overlap with.
        parts = (
            parameters_of(self._mesh, part).values() for part in ("embedding", "layers.0", "head")
        )
        largest = max(sum(4 * math.prod(parameter.shape) for parameter in part) for part in parts)
        # The eighth is room for the padding of shards.
        limit = max(rs.Options.merge_limit, largest + largest // 8)
        # Contiguating would gather all layers ahead, which is what ZeRO 3 is there to avoid.
        return rs.Options(contiguate=False, merge_limit=limit, merge_memory=sys.maxsize)

    @property
    def session(self) -> rs.Session:
        """The session, which is compiled when first used. `with` enters it."""
        if self._session is None:
            self._session = rs.Session(self.ir, options=self.options)
        return self._session

    def __enter__(self) -> Self:
        self.session.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.session.__exit__(kind, error, traceback)

    def _checked(self, tokens: Any) -> Array:
        array, vocab = np.asarray(tokens), self._mesh.config.vocab
        if array.size and array.dtype.kind not in "iu":
            raise ModelError(f"Tokens must be integers, not {array.dtype}.")
        if (outside := array[(array < 0) | (array >= vocab)]).size:
            raise ModelError(f"Token {outside[0]} is outside the vocabulary of {vocab}.")
        return array.astype(np.int32)

    def _run(self, inputs: dict[rs.HostToDeviceStream, Array]) -> dict[Any, Array]:
        """Run with each input shared out by data-parallel rank. Outputs have a row a replica."""
        plan = self._mesh.plan
        ranks = np.arange(plan.replicas) // (plan.tp * plan.cp) % plan.dp
        fed = {}
        for stream, data in inputs.items():
            shares = np.broadcast_to(data.reshape(-1, *stream.shape), (plan.dp, *stream.shape))
            # A stream has an axis for the replicas only if there are several.
            fed[stream] = shares[ranks if plan.replicas > 1 else 0]
        outputs = self.session.run(fed)
        return {stream: data.reshape(-1, *stream.shape) for stream, data in outputs.items()}
