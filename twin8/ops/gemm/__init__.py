"""The FP8 GEMM, and what the integer GEMM shares with it."""
