"""Hugging Face folders of quantized models."""
