"""What an op asks of any device, whatever its NumPy kernel does to get there."""

from enum import Enum, auto
from typing import NamedTuple

from replicasim import dtypes


class KernelKind(Enum):
    """The kinds of kernel that run at different rates, or fuse differently."""

    MATMUL = auto()
    ATTENTION = auto()
    POINTWISE = auto()
    # Pointwise, and a matrix product can do it as it writes its result.
    BIAS = auto()
    ACCUMULATION = auto()
    # It does more than stream, as a norm, a softmax or dropout does. A compiler can fuse it.
    REDUCTION = auto()
    # Nothing fuses with it.
    OPAQUE = auto()
    # A copy over the link to the host.
    HOST_TRANSFER = auto()
    # It only picks an address, so no kernel runs.
    ADDRESSING = auto()


class Product(NamedTuple):
    """`batch` products of a `rows` by `inner` and an `inner` by `columns` matrix."""

    batch: int
    rows: int
    inner: int
    columns: int

    @property
    def flops(self) -> float:
        return 2.0 * self.batch * self.rows * self.inner * self.columns


class LogicalWork(NamedTuple):
    kind: KernelKind
    # Of matrix products, in `dtype`. Other arithmetic hides behind its memory traffic.
    flops: float = 0
    dtype: dtypes.dtype | None = None
    # The shape that decides how well those flops fill the device. None is a large one.
    product: Product | None = None
    # The bytes read and written, if that is not each operand once.
    nbytes: float | None = None
    # Where eager frameworks spell it as several kernels: how many times that traffic they make.
    eager_passes: float = 1


def matrix_product(product: Product, dtype: dtypes.dtype) -> LogicalWork:
    return LogicalWork(KernelKind.MATMUL, product.flops, dtype, product)
