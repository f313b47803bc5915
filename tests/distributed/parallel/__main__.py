"""Every kind of parallelism: `python -m tests.distributed.parallel cpu FOLDER 2`."""

import importlib
import pkgutil
from pathlib import Path

from tests.distributed.launch import Scenarios

scenarios = Scenarios()
for _, kind, _ in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if kind not in ("__main__", "support"):
        own = importlib.import_module(f"tests.distributed.parallel.{kind}").scenario
        scenarios.update({f"{kind}.{name}": run for name, run in own.items()})

if __name__ == "__main__":
    scenarios.run_on_every_rank()
