"""Integer weights, and their GEMM with 16-bit activations."""
