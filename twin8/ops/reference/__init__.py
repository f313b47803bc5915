"""Each op in plain PyTorch: what CPU tensors run, and what every kernel must equal."""
