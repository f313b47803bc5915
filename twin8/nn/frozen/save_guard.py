"""Stops transformers from saving frozen layers as if they were plain ones."""

import traceback
from typing import NoReturn

import torch


def refuse(*_: object, **__: object) -> NoReturn:
    """Pickled models name this function, so it must stay here."""
    raise TypeError(
        "save_pretrained would write a frozen model's codes without saying so, and they would load "
        "as wrong weights; use twin8.save(model, directory)"
    )


def guard(module: torch.nn.Module) -> None:
    if hasattr(type(module), "save_pretrained") and hasattr(module, "base_model_prefix"):
        vars(module).setdefault("save_pretrained", refuse)


def check_caller() -> None:
    """For a model of which only a part was given to `freeze`, which then could not guard it."""
    for frame, _ in traceback.walk_stack(None):
        is_saving = frame.f_code.co_name == "save_pretrained"
        if is_saving and frame.f_globals.get("__name__") == "transformers.modeling_utils":
            refuse()
