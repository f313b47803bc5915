"""Attention in FP8, on one device."""
