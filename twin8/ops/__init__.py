"""The ops. Every module here is imported, so that an op or a kernel family only has to exist."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
