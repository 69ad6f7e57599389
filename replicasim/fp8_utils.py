"""Float8 conversion on the host."""

from typing import Any


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: Any = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> Any:
    raise NotImplementedError("float8 conversion is not available yet")
