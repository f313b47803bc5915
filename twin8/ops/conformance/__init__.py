"""Small cases that hold each kernel against the reference.

The self-test, the tuner, the check at first use and `twin8 compile` all draw on them.
"""

from twin8.ops.conformance.attention_cases import AttentionCase, TilesCase
from twin8.ops.conformance.cast_cases import BatchCase, CastCase, case_like
from twin8.ops.conformance.catalogue import cases
from twin8.ops.conformance.check import Case, kernels_of, mismatch, passes_first_use
from twin8.ops.conformance.compare import first_difference
from twin8.ops.conformance.gemm_cases import GemmCase, product_like
from twin8.ops.conformance.int_cases import IntCase
from twin8.ops.conformance.other_cases import DequantizeCase, TransposeCase, UpdateCase

__all__ = [
    "AttentionCase",
    "BatchCase",
    "Case",
    "CastCase",
    "DequantizeCase",
    "GemmCase",
    "IntCase",
    "TilesCase",
    "TransposeCase",
    "UpdateCase",
    "case_like",
    "cases",
    "first_difference",
    "kernels_of",
    "mismatch",
    "passes_first_use",
    "product_like",
]
