import json

import pytest
import torch

from twin8.cli.bench import attention
from twin8.cli.bench.attention import Work
from twin8.ops.attention import op

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.mark.filterwarnings("ignore:Flash attention")  # it lacks values narrower than keys
def test_the_benchmark_times_both_passes(twin8_command, tmp_path):
    assert twin8_command("bench", "attention", "--full", "--json", tmp_path / "report")[0] == 0
    rows = json.loads((tmp_path / "report").read_text())["results"]
    dense, long, packed, padded, window = rows[:5]
    assert len({row["name"] for row in rows}) == len(rows) > 5
    assert list(dense["us"]) == ["forward", "bf16 forward", "both", "bf16 both"]
    for name in ("forward", "both"):
        ratios = [
            *(row["us"][f"bf16 {name}"] / row["us"][name] for row in (dense, long, padded)),
            (packed["flops"] / packed["us"][name]) / (dense["flops"] / dense["us"][name]),
            long["us"][name] / window["us"][name],
        ]
        told = [row["speed"][name] for row in (dense, long, padded, packed, window)]
        assert told == pytest.approx(ratios, abs=1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({"batch": 3, "is_causal": False}, 3 * 1000 * 1000),
        ({"window": 300}, sum(min(i, 300) for i in range(1, 1001))),
        ({"lengths": (400, 600)}, sum(range(401)) + sum(range(601))),
        ({"lengths": (400, 1000), "batch": 2}, sum(range(401)) + sum(range(1001))),
    ],
)
def test_only_scores_that_are_seen_count_as_work(options, scores):
    work = Work(1000, 4, 192, value_size=128, group=2, **options)
    assert work.flops == pytest.approx(scores * 4 * 2 * (192 + 128), rel=3e-3)


@pytest.mark.parametrize(
    ("function", "field", "passes"), [("attend", "out", "forward"), ("gradients", "k", "both")]
)
def test_no_wrong_result_is_timed(twin8_command, monkeypatch, function, field, passes):
    def wrong(*arguments, right=getattr(op, function)):  # noqa: B008
        found = right(*arguments)
        return found._replace(**{field: getattr(found, field) * 1.2})

    monkeypatch.setattr(op, function, wrong)
    status, _, err = twin8_command("bench", "attention")
    assert status == 1
    assert f"wrong result from attention at 4x64, 8:2x64, causal, {passes}" in err


def test_the_check_takes_its_queries_in_several_steps(monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 2 * 100 * 7)
    assert attention.beside_pytorch(Work(100, 2, 64), True, torch.device("cpu"), 1)["absent"] == {}
