"""`Twin8Config`. Importing this imports transformers."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from twin8.nn import selection
from twin8.nn.calibration.batches import MOST_BATCHES
from twin8.nn.freeze import check_kv_cache, check_scheme

METHOD = "twin8"


class Twin8Config(QuantizationConfigMixin):  # type: ignore[misc]
    """As `quantization_config`, it has `from_pretrained` freeze each layer as its weight is read.

    The arguments are those of `twin8.freeze`, and so is the result. A function given as `skip` sees
    the modules before they have weights. With `calibration`, the whole model is loaded first.
    """

    __module__ = "twin8"  # pickled models name the class, so this must never change

    def __init__(
        self,
        scheme: str = "fp8",
        *,
        skip: selection.Skip = None,
        min_features: int = 0,
        kv_cache: str | None = None,
        group_size: int | None = None,
        calibration: Iterable[Any] | None = None,
        autotune: None = None,
    ) -> None:
        check_scheme(scheme, group_size, calibration)
        check_kv_cache(kv_cache)
        if autotune is not None:
            raise ValueError(
                "autotune times the whole model in floats; load it without a quantization_config, "
                "and call twin8.freeze(model, autotune=...)"
            )
        self.quant_method = METHOD
        self.scheme, self.group_size, self.kv_cache = scheme, group_size, kv_cache
        is_several = isinstance(skip, Iterable) and not (isinstance(skip, str) or callable(skip))
        self.skip = list(skip) if is_several else skip  # type: ignore[arg-type]
        self.min_features = min_features
        if isinstance(calibration, Iterator):  # it would serve only one load, and may have no end
            calibration = list(itertools.islice(calibration, MOST_BATCHES + 1))
        self.calibration = calibration

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, *args, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, so it has no calibration data, and only the `repr` of a function."""
        skip = repr(self.skip) if callable(self.skip) else copy.copy(self.skip)
        return {k: v for k, v in vars(self).items() if k != "calibration"} | {"skip": skip}

    def get(self, key: str, default: Any = None) -> Any:
        """Given `config=model.config`, `from_pretrained` takes this for a dict."""
        return vars(self).get(key, default)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __deepcopy__(self, memo: Any) -> "Twin8Config":
        """transformers copies it several times, which the calibration data must be spared."""
        copied = copy.copy(self)
        if isinstance(self.skip, list):
            copied.skip = list(self.skip)
        return copied
