"""FP8 kernels for PyTorch with one API, one source and the same numbers on NVIDIA and AMD."""

from typing import TYPE_CHECKING

from twin8 import distributed, nn
from twin8.backends.devices import emulate
from twin8.common.tensor import Fp8Tensor
from twin8.hf import plugin as _hf_plugin
from twin8.hf.checkpoint.load import load
from twin8.hf.checkpoint.save import save
from twin8.nn.attention import attention, varlen_attention
from twin8.nn.convert import convert
from twin8.nn.freeze import freeze
from twin8.nn.scaling import DelayedScaling, update_scales
from twin8.ops.cast.api import (
    cast_transpose,
    cast_transpose_dbias,
    cast_transpose_dglu,
    get_format,
    glu_quantize,
    multi_cast_transpose,
    norm_quantize,
    quantize,
)
from twin8.ops.grouped.api import grouped_linear
from twin8.ops.int_gemm.nibbles import pack_int4, unpack_int4
from twin8.ops.int_gemm.quantize import quantize_weight
from twin8.ops.int_gemm.weight import IntWeight
from twin8.ops.linear import linear, linear_kernel
from twin8.runtime.kernel import Kernel

__all__ = [
    "DelayedScaling",
    "Fp8Tensor",
    "IntWeight",
    "Kernel",
    "attention",
    "cast_transpose",
    "cast_transpose_dbias",
    "cast_transpose_dglu",
    "convert",
    "distributed",
    "emulate",
    "freeze",
    "get_format",
    "glu_quantize",
    "grouped_linear",
    "linear",
    "linear_kernel",
    "load",
    "multi_cast_transpose",
    "nn",
    "norm_quantize",
    "pack_int4",
    "quantize",
    "quantize_weight",
    "save",
    "unpack_int4",
    "update_scales",
    "varlen_attention",
]
__version__ = "0.1.0"

_hf_plugin.install()

# It needs transformers, so it is imported at first use, and not by `from twin8 import *`.
if TYPE_CHECKING:
    from twin8.hf.quantization_config import Twin8Config as Twin8Config
else:

    def __getattr__(name: str) -> type:
        if name != "Twin8Config":
            raise AttributeError(f"module 'twin8' has no attribute {name!r}")
        return _hf_plugin.quantization_config()
