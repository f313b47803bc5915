"""Fast `generate` for frozen models.

`loop` joins transformers' sampling loop, and `steps` runs its decode steps as a graph, on the
`storage` of a KV cache. `plain` says which models allow that. `fp8_cache` is the cache in FP8.
"""
