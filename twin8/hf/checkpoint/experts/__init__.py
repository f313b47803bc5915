"""Quantized experts: a checkpoint has a matrix for each, and a frozen model stacks them."""
