"""The price of a half-precision program's kernels, had its layers' projections run in float8."""

from replicasim import dtypes
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.fusion import Charge
from replicasim._cost.prices import compute_seconds
from replicasim._ir.logical_work import KernelKind, LogicalWork

# A tensor is read for its scale and again for its cast, and is written in two layouts. That is six
# bytes for each element, which two of a projection's three products share.
_CAST_BYTES = 3


def float8_seconds(charge: Charge, machine: Accelerator, vocabulary: int) -> float:
    """Attention stays in half precision, and so does the product over a device's `vocabulary`."""
    work, product = charge.work, charge.work.product
    if work.kind is not KernelKind.MATMUL or not product:
        return compute_seconds(charge, machine)
    if product.batch > 1 or vocabulary in product[1:]:
        return compute_seconds(charge, machine)
    elements = product.inner * (product.rows + product.columns)
    casts = Charge(LogicalWork(KernelKind.POINTWISE), _CAST_BYTES * elements, launches=2)
    narrow = Charge(work._replace(dtype=dtypes.float8_143), charge.nbytes - elements, 1)
    return compute_seconds(casts, machine) + compute_seconds(narrow, machine)
