"""Stand-ins for the modules that PopXL programs compile from C++."""

from collections.abc import Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NoReturn, Self

from replicasim import Graph, Tensor
from replicasim.compat import _missing
from replicasim.ops._nn.rotary import rotate_heads


class PopartGraph:
    """`graph._pb_graph`, which programs only pass on."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __getattr__(self, name: str) -> NoReturn:
        _missing.refuse(f"Graph._pb_graph.{name}")


class RotaryPosEmbedOp:
    """The op of Llama and Dolly, which pairs feature `j` with `j + rotaryDim / 2`."""

    def __init__(self, result: Tensor) -> None:
        self._results = [result]

    @classmethod
    def createOpInGraph(
        cls,
        graph: PopartGraph,
        inputs: Mapping[int, str],
        outputs: Mapping[int, str],
        rotaryDim: int,
        settings: object,
    ) -> Self:
        t, sin, cos = (graph.graph.get_tensor(inputs[index]) for index in range(3))
        with graph.graph:
            return cls(rotate_heads(t, sin, cos, rotaryDim, interleaved=False))

    def outTensor(self, index: int) -> Tensor:
        return self._results[index]


class Finder(Loader):
    """Finds the rotary op's binding in any package, and explains why there is no other."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        module = name.rpartition(".")[2]
        if module == "rotary_pos_embed_binding":
            return ModuleSpec(name, self)
        if any(Path(folder, f"{module}.cpp").is_file() for folder in path or ()):
            raise ImportError(
                f"{name} is a C++ op, which replicasim cannot compile. "
                "Write it in Python instead: see docs/custom-ops.md."
            )
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["RotaryPosEmbedOp"] = RotaryPosEmbedOp
