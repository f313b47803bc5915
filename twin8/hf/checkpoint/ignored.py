"""The `ignore` list of a saved config: all that a reader might take for a quantized layer.

Serving engines build routers and experts as linear layers, whatever transformers makes of them, and
look for the scales of each one that the list does not name.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from twin8.hf.checkpoint.names import Published, owner_of

Tensor = torch.Tensor


def names_of(
    model: Any,
    slots: Mapping[str, Tensor],
    published: Published,
    carried: Mapping[str, Tensor],
    frozen: Collection[str],
    stacked: Collection[str],
) -> list[str]:
    """Each by the model's name for it, and by the published one. `stacked` are plain experts."""
    plain = {
        key: slot
        for key, slot in slots.items()
        if not isinstance(model.get_submodule(owner_of(key)), torch.nn.Embedding)
    }
    tensors = plain | {published.renamed.get(key, key): slot for key, slot in plain.items()}
    for keys in published.groups:
        tensors |= published.shapes(keys, slots)
    tensors |= carried

    layers, experts = list[str](), list(stacked)
    experts += [
        owner_of(name) for key, name in published.renamed.items() if owner_of(key) in stacked
    ]
    for name, tensor in tensors.items():
        holder = re.match(r"(.*\.experts)\.", name)
        if holder and not any(layer.startswith(holder[0]) for layer in frozen):
            experts.append(holder[1])
        elif tensor.ndim == 2 and name.endswith(".weight") and owner_of(name) not in frozen:
            layers.append(owner_of(name))
    experts = list(dict.fromkeys(experts))
    insides = (pattern_of(each, frozen) + ".*" for each in experts)
    return list(dict.fromkeys([*layers, *experts, *insides]))


def pattern_of(module: str, others: Collection[str]) -> str:
    """Matches how names inside the module begin, and none of `others`.

    It has no more of the name than it needs, since vLLM may change a name's start.
    """
    parts = module.split(".")
    for start in reversed(range(len(parts))):
        ending = ".".join(parts[start:])
        if not any(f".{ending}." in f".{layer}" for layer in others):
            break
    return rf"re:(.*\.)?{re.escape(ending)}\."
