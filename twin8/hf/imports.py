"""Ways to refer to a module without importing it yet."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def alias_module(alias: str, name: str, attribute: str) -> None:
    """Makes `from alias import attribute` import the module `name` and take it from there."""

    def look_up(wanted: str) -> Any:
        if wanted != attribute:  # tools such as `inspect` probe every module in sys.modules
            raise AttributeError(f"module {alias!r} has no attribute {wanted!r}")
        return getattr(importlib.import_module(name), attribute)

    module = importlib.util.module_from_spec(ModuleSpec(alias, None))
    vars(module)["__getattr__"] = look_up
    sys.modules[alias] = module


def when_imported(name: str, act: Callable[[ModuleType], None]) -> None:
    """Calls `act` with the module once the program has imported it, or now if it already has."""
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, act))


class _Watcher:
    """A finder that lets the others find the module, and only follows its loading."""

    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act, self._is_asking = name, act, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Follower(spec.loader, self._act)  # type: ignore[assignment]
        return spec


class _Follower:
    def __init__(self, loader: Any, act: Callable[[ModuleType], None]) -> None:
        self._loader, self._act = loader, act

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._act(module)
