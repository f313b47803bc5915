"""Runs a module's scenarios on several ranks, all in one start, since ranks are slow to start."""

import datetime
import functools
import os
import sys

import torch
import torch.distributed as dist

from tests.support import python

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


class GlooWithOneWorker(dist.ProcessGroupGloo):
    """Two would write the last collective's name with no lock, and can corrupt the heap."""

    def __init__(self, store, rank, size, timeout):
        options = self._Options()
        options._devices = [self.create_device(interface="lo")]
        options._threads, options._timeout = 1, timeout
        super().__init__(store, rank, size, options)


class Scenarios(dict):
    """Also the decorator that adds one."""

    def __call__(self, function):
        self[function.__name__] = function
        return function

    def on(self, *counts):
        """Adds a scenario for only these numbers of ranks, which saves time."""

        def add(run):
            @functools.wraps(run)
            def if_suited(device, folder):
                if dist.get_world_size() in counts:
                    run(device, folder)

            return self(if_suited)

        return add

    def run_on_every_rank(self):
        device, folder, ranks = sys.argv[1:]
        arguments = device, folder, int(ranks)
        torch.multiprocessing.start_processes(self._run, arguments, int(ranks), start_method="fork")

    def _run(self, rank, device, folder, ranks):
        torch.set_num_threads(1)
        dist.distributed_c10d.ProcessGroupGloo = GlooWithOneWorker
        if device == "cuda":
            if torch.cuda.device_count() < ranks:  # NCCL lets ranks share a GPU only as two hosts
                os.environ["NCCL_HOSTID"] = f"host{rank}"
            torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            f"file://{folder}/rendezvous",
            datetime.timedelta(seconds=120),
            rank=rank,
            world_size=ranks,
        )
        for name, run in self.items():
            run(device, folder)
            os.write(1, f"rank {rank} passed {name}\n".encode())
        dist.barrier()
        dist.destroy_process_group()


def launch(module, device, folder, ranks):
    return python("-m", module, device, folder, ranks, check=False, **LOOPBACK)


def assert_passed(run, scenario):
    for rank in range(int(run.args[-1])):
        assert f"rank {rank} passed {scenario}\n" in run.stdout, run.stderr[-4000:]
