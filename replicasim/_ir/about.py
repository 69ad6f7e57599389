"""What the builder of an Ir knows of it, and its ops do not tell."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from replicasim._ir.grouping import Grouping


@dataclass(frozen=True)
class About:
    """Only estimates read it. The counts are for one run, over all the replicas."""

    tokens: int | None = None
    # The flops that the model needs, without those that are recomputed or padded.
    model_flops: float | None = None
    # How a framework would turn its ops into kernels.
    kernels: str = "eager"
    grouping_names: Mapping[Grouping, str] = field(default_factory=dict)
