"""The FP8 matrix product behind `linear`: problems, the choice of a kernel, and its launch."""
