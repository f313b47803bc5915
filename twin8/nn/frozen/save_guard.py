"""Stops transformers from saving frozen layers as if they were plain ones."""

import functools
from typing import Any, NoReturn

import torch

from twin8.common.imports import when_imported


def refuse(*_: object, **__: object) -> NoReturn:
    """Pickled models name this function, so it must stay here."""
    raise TypeError(
        "save_pretrained would write a frozen model's codes without saying so, and they would load "
        "as wrong weights; use twin8.save(model, directory)"
    )


@functools.cache
def guard_against(frozen: type[torch.nn.Module]) -> None:
    """Wraps the method of the base class, since a layer cannot tell which models hold it."""

    def wrap(modeling: Any) -> None:
        save = modeling.PreTrainedModel.save_pretrained

        @functools.wraps(save)
        def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
            names = [name for name, module in self.named_modules() if isinstance(module, frozen)]
            if getattr(self, "_hf_peft_config_loaded", False):  # it then writes only the adapter
                names = [name for name in names if "modules_to_save" in name.split(".")]
            if names:
                refuse()
            return save(self, *args, **kwargs)

        modeling.PreTrainedModel.save_pretrained = save_pretrained

    when_imported("transformers.modeling_utils", wrap)
