"""Hands the decode steps of transformers' sampling loop to twin8, and leaves it all the rest."""

import functools
import importlib
from typing import Any

from twin8.hf.imports import when_imported
from twin8.nn.frozen.weight import FrozenWeight


@functools.cache
def install() -> None:
    """Wraps the method of the base class, since a layer cannot tell which models hold it."""
    when_imported("transformers.generation.utils", _wrap)


def _wrap(generation: Any) -> None:
    sample = generation.GenerationMixin._sample  # greedy search too

    @functools.wraps(sample)
    def _sample(model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        config, criteria = kwargs.get("generation_config"), kwargs.get("stopping_criteria")
        is_frozen = any(isinstance(each, FrozenWeight) for each in model.modules())
        if config is None or criteria is None or not is_frozen:
            return sample(model, input_ids, *args, **kwargs)
        most_steps = config.max_length - input_ids.shape[1] - 1  # the prefill gives the first token
        module = importlib.import_module("twin8.hf.generation.steps")
        steps = module.Steps(model, most_steps)
        kwargs["stopping_criteria"] = module.CriteriaThenStep(criteria, steps)
        try:
            return sample(_WithSteps(model, steps), input_ids, *args, **kwargs)
        finally:
            steps.close()

    generation.GenerationMixin._sample = _sample


class _WithSteps:
    """Stands for the model in one loop, which calls it directly only for its decode steps."""

    def __init__(self, model: Any, steps: Any) -> None:
        self._twin8_model, self._twin8_steps = model, steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._twin8_model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self._twin8_steps.take(inputs)
