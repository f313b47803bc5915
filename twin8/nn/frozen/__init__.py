"""Layers whose weights were quantized once."""
