"""Formats, tensors, targets and kernel sources. Nothing here imports a vendor's library."""
