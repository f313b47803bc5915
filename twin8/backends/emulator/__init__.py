"""The emulator: kernels compiled for the host, and run with a GPU's waves and barriers."""
