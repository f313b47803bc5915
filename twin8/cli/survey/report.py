"""A survey's report, whose format docs/tuning.md describes."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from twin8.cli import info
from twin8.cli.bench.rows import Row
from twin8.cli.console import format_table, writing
from twin8.cli.survey.plan import Step
from twin8.cli.survey.privacy import anonymous
from twin8.common.files import write_atomically
from twin8.common.target import Target
from twin8.ops.tuning.table import AnyEntry, fields_of

_FORMAT, _VERSION = "twin8 survey", 1
_STATUSES = ("done", "failed", "skipped", "left out")
_FACTS_WITH_PATHS = ("compiler", "table", "problem")
_MOST_CHARACTERS, _MOST_FAILURES_SHOWN = 6000, 10


class Report:
    """It is whole at every moment: a step counts as left out until it is recorded."""

    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.ending, self._minutes = path, "unfinished", minutes
        self._start = time.monotonic()
        self._machine = {name: fact for name, fact in info.software_facts() if name != "cache"}
        self._target: Row | None = None
        self._steps: dict[tuple[str, str], Row] = {}
        self._selftest: dict[str, Row] = {}
        self._tuning: list[Row] = []
        self._timings = defaultdict[str, list[Row]](list)

    @property
    def has_failed(self) -> bool:
        return self.ending == "could not start" or bool(self._with_status("failed"))

    @property
    def has_left_out(self) -> bool:
        return bool(self._with_status("left out"))

    def expect(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self.record(step, "left out")

    def record(
        self, step: Step, status: str, reason: str = "", output: str = "", seconds: float = 0
    ) -> None:
        self._steps[step.stage, step.name] = {
            **{"stage": step.stage, "name": step.name, "status": status},
            **{"seconds": round(seconds, 1), "reason": _text(reason), "output": _text(output)},
        }

    def set_machine(self, facts: dict[str, str], target: Target | None) -> None:
        self._machine = {k: _text(v) if k in _FACTS_WITH_PATHS else v for k, v in facts.items()}
        if target:
            units = target.multiprocessors
            self._target = {"arch": target.arch, "units": units, "card": target.card}

    def add_selftest(self, row: Row) -> None:
        family = self._selftest.setdefault(row["kernels"], {**row, "passed": 0, "failed": []})
        family["passed"] += row["passed"]
        family["failed"] += [{k: _text(v) for k, v in each.items()} for each in row["failed"]]

    def add_tuning(self, entries: Iterable[AnyEntry]) -> None:
        self._tuning += map(fields_of, entries)

    def add_timing(self, op: str, row: Row) -> None:
        absent = {peer: _text(reason) for peer, reason in row.get("absent", {}).items()}
        self._timings[op].append({**row, "absent": absent})

    def save(self) -> None:
        document: dict[str, Any] = {
            "format": _FORMAT,
            "version": _VERSION,
            "ending": self.ending,
            "minutes": self._minutes,
            "seconds": round(time.monotonic() - self._start, 1),
            "machine": self._machine,
            "target": self._target,
            "selftest": list(self._selftest.values()),
            "tuning": self._tuning,
            "timings": self._timings,
            "steps": list(self._steps.values()),
        }
        with writing(self.path):
            write_atomically(self.path, json.dumps(document, indent=1).encode() + b"\n")

    def summary(self) -> str:
        counts = defaultdict[str, Counter[str]](Counter)
        for step in self._steps.values():
            stage = "selftest" if step["stage"].startswith("selftest") else step["stage"]
            counts[stage][step["status"]] += 1
        rows = [(stage, *(count[each] for each in _STATUSES)) for stage, count in counts.items()]
        lines = [format_table(("steps", *_STATUSES), rows), ""]
        for step in self._with_status("failed")[:_MOST_FAILURES_SHOWN]:
            name, reason = f"{step['stage']} {step['name']}".strip(), step["reason"]
            lines.append(f"FAILED {name}: {reason.splitlines()[0]}")
        minutes = (time.monotonic() - self._start) / 60
        return "\n".join([*lines, f"Ended after {minutes:.1f} minutes: {self.ending}."])

    def _with_status(self, status: str) -> list[Row]:
        return [step for step in self._steps.values() if step["status"] == status]


def is_replaceable(path: Path) -> bool:
    """Whether it is an empty file or a report. A pipe could not be rewritten after every step."""
    if not path.is_file():
        return False
    with writing(path), path.open("rb") as file:
        start = file.read(100)
    return not start or f'"{_FORMAT}"'.encode() in start


def _text(text: str) -> str:
    """Free text. A compiler's first error and a traceback's last line are what matter."""
    text, half = anonymous(text), _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
