"""Remembers trials' times by device, in a small file each beside the compiled kernels."""

import contextlib
import hashlib
import json
import math
import platform
from pathlib import Path

import torch

import twin8
from twin8.backends import cache
from twin8.backends.devices import device_for
from twin8.common.files import write_atomically
from twin8.nn.autotune.trial import Costs, Trial
from twin8.ops import tuning

_VERSION = 1  # of an entry's format
# Part of an entry's name. Raise it when the code that a trial times gets faster or slower.
_GENERATION = 2

_unsaved: dict[Path, Costs] = {}


def costs_of(trial: Trial) -> Costs:
    anywhere = trial._replace(use=trial.use._replace(device=torch.device(trial.use.device.type)))
    identity = repr((_GENERATION, anywhere, _machine(trial.use.device)))
    path = cache.directory() / f"autotune-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
    costs = _unsaved.get(path) or read(path)
    if costs is None:
        costs = trial.measure()
        try:
            write_atomically(path, json.dumps({"version": _VERSION, **costs._asdict()}).encode())
        except OSError as error:
            _unsaved[path] = costs
            cache.warn_unwritable(error)
    return costs


def read(path: Path) -> Costs | None:
    """A damaged entry counts as none, and is measured again."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        entry = json.loads(path.read_bytes())
        costs = Costs(*(float(entry[name]) for name in Costs._fields))
        if entry["version"] == _VERSION and all(0 <= each < math.inf for each in costs):
            return costs
    return None


def _machine(where: torch.device) -> tuple[object, ...]:
    """All that the times depend on. The host's processor matters wherever it sets the pace."""
    device = device_for(where)
    kernels = device and (device.target, tuning.table_for(device.target))
    card = torch.cuda.get_device_name(where) if where.type == "cuda" else torch.get_num_threads()
    return twin8.__version__, torch.__version__, card, kernels, _processor(), _fp32_precision()


def _processor() -> str:
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return next(line for line in lines if line.startswith("model name"))
    return platform.machine()


def _fp32_precision() -> object:
    """Whether fp32 GEMMs use TF32. Reading the older setting raises once the newer is set."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision if torch.__version__ >= "2.9" else matmul.allow_tf32
