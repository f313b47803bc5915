"""DelayedScaling as a module: saving, converting, and sharing between ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, load_file, save

import twin8
from tests.support import NAN, SAMPLES, python


def used_state():
    state = twin8.DelayedScaling("e5m2", history=3, margin=1)
    for amax in (7.0, 3.5):
        state.amax.fill_(amax)
        state.update()
    state.amax.fill_(1.00001)
    return state


def as_lists(state):
    return {name: tensor.tolist() for name, tensor in state.state_dict().items()}


SAVED = {"scale": 2**-12, "history": [3.5, 7, 0], "amax": torch.tensor(1.00001).item()}


@pytest.mark.parametrize("assign", [False, True])
def test_state_is_saved_and_restored(assign):
    today = load(save(used_state().state_dict()))
    for saved in (today, load_file(SAMPLES / "delayed-scaling-v1.safetensors")):
        state = twin8.DelayedScaling("e5m2", 3, 1, device="meta" if assign else "cpu")
        state.load_state_dict(saved, assign=assign)
        assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
        assert as_lists(state) == SAVED


def test_a_checkpoint_that_does_not_fit_is_reported():
    with pytest.raises(RuntimeError, match="size mismatch for history"):
        twin8.DelayedScaling().load_state_dict(used_state().state_dict())
    assert used_state().load_state_dict({}, strict=False).missing_keys == list(SAVED)


@pytest.mark.parametrize(
    "convert", [lambda m: m.to(torch.bfloat16), torch.nn.Module.double, copy.deepcopy]
)
def test_converting_a_model_leaves_it_in_fp32(convert):
    state = convert(torch.nn.Sequential(used_state()))[0]
    assert {tensor.dtype for tensor in state.state_dict().values()} == {torch.float32}
    assert as_lists(state) == SAVED


def test_it_can_be_built_on_the_meta_device():
    with torch.device("meta"):
        state = twin8.DelayedScaling(history=2)
    state.to_empty(device="cpu").reset_parameters()
    assert as_lists(state) == {"scale": 1, "history": [0, 0], "amax": 0}


@pytest.mark.parametrize(
    ("kind", "message", "arguments"),
    [
        (ValueError, 'fmt must be "e4m3" or "e5m2"', {"fmt": torch.float8_e4m3fn}),
        (ValueError, "history must be from 1 to 1048576, got 0", {"history": 0}),
        (ValueError, "device must be one such as", {"device": "gpu"}),
        (TypeError, "history must be an integer, got float", {"history": 16.0}),
        (ValueError, "margin must be from -8 to 32, got 200", {"margin": 200}),
    ],
)
def test_wrong_argument(kind, message, arguments):
    with pytest.raises(kind, match=message):
        twin8.DelayedScaling(**arguments)


def test_update_refuses_what_it_could_not_write_to():
    with pytest.raises(TypeError, match="model must be a module or a sequence of them, got int"):
        twin8.update_scales([used_state(), 3])
    with pytest.raises(TypeError, match="group must be a process group"):
        used_state().update("world")
    with pytest.raises(TypeError, match="amax must be a float32 tensor"):
        used_state().amax = 3.0
    state = used_state()
    state.history = state.history.half()
    with pytest.raises(ValueError, match="dense 1-d float32 history"):
        state.update()


class Layer(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.state = twin8.DelayedScaling()

    def forward(self, x):
        twin8.quantize(x, scale=self.state.scale, amax=self.state.amax)
        return super().forward(x)


def test_its_tensors_can_be_swapped_and_its_states_named():
    layer = Layer()
    swapped = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    torch.func.functional_call(layer, swapped, torch.tensor([-3.0]))
    assert (swapped["state.amax"], layer.state.amax) == (3, 0)
    layer.state.amax += 448
    twin8.update_scales({"x": layer.state})
    assert layer.state.history[0] == 448


def run_rank(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=3)
    pair = dist.new_group([0, 1])
    a, b, unused, overflowed = states = [twin8.DelayedScaling() for _ in range(4)]
    (a, b, unused)[rank].amax.fill_(448 * (2 + rank))
    overflowed.amax.fill_(NAN if rank == 1 else 5)
    if rank < 2:
        reduce, calls = dist.all_reduce, []
        dist.all_reduce = lambda *arguments: calls.append(reduce(*arguments))
        with twin8.emulate("gfx942" if rank else "sm_90"):
            twin8.update_scales(states, pair)
        dist.all_reduce = reduce
        assert ([state.scale.item() for state in states], len(calls)) == ([2, 3, 1, 1], 1)
        assert all(state.amax == 0 for state in states)

    model = torch.nn.parallel.DistributedDataParallel(Layer())
    for value in (8.0 if rank == 1 else 1.0, 1.0):
        model(torch.tensor([value])).backward()
    model.module.state.update(dist.group.WORLD)
    assert model.module.state.history[0] == 8
    dist.destroy_process_group()


def test_ranks_agree_through_one_all_reduce_over_their_group(emulator, tmp_path):
    script = "import sys, torch; from tests.nn.test_scaling import run_rank\n"
    script += (
        "torch.multiprocessing.start_processes(run_rank, sys.argv[1:], 3, start_method='fork')"
    )
    assert python("-c", script, tmp_path / "rendezvous", GLOO_SOCKET_IFNAME="lo").returncode == 0
