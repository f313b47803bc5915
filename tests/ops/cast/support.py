"""The arguments of `layer_cast`, by name."""

import torch

from tests.support import E4M3


def layer_arguments(x, dtype=E4M3, joined=(), **given):
    """With a wider dtype than FP8, the result has no scale."""
    eps = None if given.get("weight") is None else 1e-6
    usual = {
        **{"act_input": None, "up": None, "weight": None, "bias": None, "kind": "plain"},
        **{"act": None, "eps": eps, "transpose": False},
        **{"history": None, "dtype": dtype, "portable": dtype.itemsize == 1, "block": ()},
        **{"scale": None, "amax": None, "padded": False, "tile": None, "zero_centred": False},
        **{
            "branch": None,
            **dict(zip(("second", "third"), [*joined, None, None], strict=False)),
            **{"join_dim": 0, "sources": None, "factors": None, "group": None, "sharded_dim": 0},
        },
    }
    assert given.keys() <= usual.keys()
    return x, *(usual | given).values()


def on_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
