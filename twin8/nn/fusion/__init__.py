"""Fused MLPs and decoder layers.

`trace` learns what a module's `forward` computes, and `guards` checks on each call that this still
holds. `patterns` finds the `stages` in it, which `blocks` joins into autograd nodes.
"""
