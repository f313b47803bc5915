"""`convert(model, context_parallel=group)`: the ring inside a model of transformers."""
