"""FP8 kernels for PyTorch with one API, one source and the same numbers on NVIDIA and AMD."""

from twin8.backends.devices import emulate
from twin8.common.tensor import Fp8Tensor
from twin8.ops.cast import cast_transpose, get_format, quantize

__all__ = ["Fp8Tensor", "cast_transpose", "emulate", "get_format", "quantize"]
__version__ = "0.1.0"
