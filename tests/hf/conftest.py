import collections

import pytest
import torch


@pytest.fixture(autouse=True)
def transformers():
    torch.manual_seed(0)
    return pytest.importorskip("transformers")


class PythonGraph:
    """Stands for a graph on a CPU: a capture has no effect, and replays share one result."""

    is_captured = False

    def warm_up(self, function):
        return function()

    def capture(self, function):
        self.function, self.outputs, self.is_captured = function, None, True

    def start_replay(self):
        result = self.function()
        self.outputs = self.outputs or result
        self.outputs.logits.copy_(result.logits)

    def result(self):
        return self.outputs

    def close(self):
        self.function = self.outputs = None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch, transformers):
    if request.param == "cpu":
        monkeypatch.setattr("twin8.hf.generation.steps._new_graph", lambda *_: PythonGraph())
    return torch.device(request.param)


@pytest.fixture
def counts(monkeypatch, transformers):
    """Of the fused steps, and of the captures and replays."""
    from twin8.hf.generation.storage import Storage
    from twin8.runtime.graphs import Graph

    counter = collections.Counter()

    def count(owner, name, key):
        method = getattr(owner, name)

        def counted(*arguments):
            result = method(*arguments)
            counter[key] += 1
            return result

        monkeypatch.setattr(owner, name, counted)

    count(Storage, "advance", "steps")
    for kind in (Graph, PythonGraph):
        count(kind, "capture", "captures")
        count(kind, "start_replay", "replays")
    return counter


@pytest.fixture
def little_room(monkeypatch, transformers):
    monkeypatch.setattr("twin8.hf.generation.steps._MOST_ROOM", 5)
