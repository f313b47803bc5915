"""Weights of 4 or 8 bits: their rounding, their layout in memory and the class that holds them."""
