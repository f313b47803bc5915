"""Stops transformers from saving frozen layers as if they were plain ones."""

import functools
from typing import Any, NoReturn

from twin8.hf.imports import when_imported
from twin8.nn.frozen.weight import FrozenWeight


def refuse(*_: object, **__: object) -> NoReturn:
    """Older pickles of frozen models hold this function as their `save_pretrained`."""
    raise TypeError(
        "save_pretrained would write a frozen model's codes without saying so, and they would load "
        "as wrong weights; use twin8.save(model, directory)"
    )


refuse.__module__ = "twin8.nn.frozen.save_guard"  # as those pickles name it


@functools.cache
def install() -> None:
    """Wraps the method of the base class, since a layer cannot tell which models hold it."""
    when_imported("transformers.modeling_utils", _wrap)


def _wrap(modeling: Any) -> None:
    save = modeling.PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        names = [name for name, module in self.named_modules() if isinstance(module, FrozenWeight)]
        if getattr(self, "_hf_peft_config_loaded", False):  # it then writes only the adapter
            names = [name for name in names if "modules_to_save" in name.split(".")]
        if names:
            refuse()
        return save(self, *args, **kwargs)

    modeling.PreTrainedModel.save_pretrained = save_pretrained
