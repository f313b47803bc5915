"""Takes a survey's steps in turn, within its time, and decides what a failure rules out."""

import functools
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from twin8.cli import tune
from twin8.cli.console import UsageError, check_writable
from twin8.cli.survey import plan
from twin8.cli.survey.plan import Step
from twin8.cli.survey.report import Report
from twin8.cli.survey.worker import Outcome, Worker
from twin8.common.errors import SetupError
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.tuning.table import AnyEntry

_STEP_SECONDS = 60.0, 120.0  # a step may take a quarter of the whole, within these bounds
_RESERVED_SHARE, _MOST_RESERVED_SECONDS = 1 / 12, 30.0  # for the command's own start and end
_MOST_FAILURES = 3  # of a stage, in a row; each costs the start of a process


class Runner:
    def __init__(self, worker: Worker, report: Report, seconds: float) -> None:
        self.table: Path | None = None  # once it is written
        self._worker, self._report = worker, report
        reserved = min(_RESERVED_SHARE * seconds, _MOST_RESERVED_SECONDS)
        self._deadline = time.monotonic() + seconds - reserved
        self._step_seconds = min(max(seconds / 4, _STEP_SECONDS[0]), _STEP_SECONDS[1])
        self._unproven = Counter[str]()  # for each family, the steps that it has yet to pass
        self._failures = Counter[str]()
        self._hung = set[str]()

    def run(self) -> None:
        steps = self._prepare()
        for step in steps:
            if self._must_end():
                break
            if reason := self._reason_to_skip(step):
                self._report.record(step, "skipped", reason)
            else:
                self._take(step)
        if self._worker.is_interrupted():
            self._report.ending = "interrupted"
        elif not steps:
            self._report.ending = "could not start"
        else:
            self._report.ending = "out of time" if self._report.has_left_out else "finished"

    def _prepare(self) -> list[Step]:
        self._report.expect([plan.IDENTIFY])
        self._report.save()
        if not self._take(plan.IDENTIFY):
            return []
        steps = plan.steps_for(self._target)
        self._report.expect(steps)
        self._unproven.update(step.subject for step in steps if step.kind == "selftest")
        return steps

    def _must_end(self) -> bool:
        return self._worker.is_interrupted() or time.monotonic() >= self._deadline

    def _passed(self) -> set[str]:
        return {family for family, count in self._unproven.items() if not count}

    def _reason_to_skip(self, step: Step) -> str | None:
        if step.stage in self._hung:
            return "an earlier step of this stage hung"
        if self._failures[step.stage] >= _MOST_FAILURES:
            return f"{_MOST_FAILURES} steps of this stage failed in a row"
        if step.kind == "tune" and self._passed().isdisjoint(step.needs):
            return "its kernels did not pass the self-test"
        # A benchmark checks its own results, so only a hang rules it out.
        if step.kind == "bench" and any(f"selftest {each}" in self._hung for each in step.needs):
            return "its kernels hung in the self-test"
        return None

    def _take(self, step: Step) -> bool:
        """Whether it succeeded."""
        limit = step.patience * self._step_seconds
        left = max(self._deadline - time.monotonic(), 1e-3)
        call = functools.partial(step.call, self._passed()) if step.takes_passed else step.call
        outcome = self._worker.call(call, min(limit, left))
        status, reason = "failed", ""
        if outcome.ending == "returned":
            reason = self._keep(step, outcome)
            status = "failed" if reason else "done"
            if step.kind == "selftest":  # it has only listed its cases
                outcome = outcome._replace(output="")
        elif outcome.ending == "died":
            reason = outcome.output.rpartition("\n")[2].strip() or "its process ended"
        elif outcome.ending == "timed out" and limit <= left:
            reason = f"it did not end within {limit:g} s"
            self._hung.add(step.stage)
        else:
            status = "left out"
        if status == "failed":
            self._worker.stop()  # after a kernel's fault, every call in that process would fail
        self._failures[step.stage] = self._failures[step.stage] + 1 if status == "failed" else 0
        self._report.record(step, status, reason, outcome.output, outcome.seconds)
        self._report.save()
        shown = "cut short" if status == "left out" else status
        print(f"{shown:<9} {outcome.seconds:5.1f} s  {step.stage}  {step.name}".strip(), flush=True)
        return status == "done"

    def _keep(self, step: Step, outcome: Outcome) -> str:
        """Stores a step's result, and says what is wrong with it, if anything."""
        result = outcome.result
        try:
            if step.kind == "info":
                self._begin(*result)
            elif step.kind == "tune":
                self._report.add_tuning(result)
                self._save_table(result)
            elif step.kind == "bench":
                self._report.add_timing(step.subject, result)
            else:
                self._report.add_selftest(result)
                if failed := result["failed"]:
                    return f"{len(failed)} of its cases failed; the first: {failed[0]['fault']}"
                self._unproven[step.subject] -= 1
        except (SetupError, UsageError) as error:
            return str(error)
        return ""

    def _begin(self, facts: dict[str, str], target: Target | None) -> None:
        self._report.set_machine(facts, target)
        if target is None:
            raise SetupError(facts["problem"])
        self._target = target
        check_writable(tuning.user_file(target))

    def _save_table(self, entries: Sequence[AnyEntry]) -> None:
        """After every step, so that later ones use it and an early end loses nothing."""
        if not entries:
            return
        path = tuning.user_file(self._target)
        if self.table is None and path.is_file():
            tune.back_up(path)
        tune.save(entries, tune.saved_entries(path, self._target), path, self._target)
        self.table = path
