"""What twin8 adds to torch.distributed."""
