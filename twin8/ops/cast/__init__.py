"""Casts to FP8, alone, fused or in batches; and the way back."""
