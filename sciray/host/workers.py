"""The worker processes of `--machine.num-devices`. Nerfstudio's own workers require CUDA."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from multiprocessing.context import SpawnProcess
from typing import Any
from unittest import mock

import drjit
import torch
from nerfstudio.configs.base_config import MachineConfig
from nerfstudio.utils import comms
from torch import distributed, multiprocessing

from sciray.errors import UserError
from sciray.host.run_config import RunConfig
from sciray.host.runs import run_trainer

_SHUTDOWN_TIMEOUT_SECONDS = 30
"""How long the other workers may take to exit after one has failed."""


@contextmanager
def patch_process_launcher(machine: MachineConfig) -> Iterator[None]:
    """Make Nerfstudio's training script start sciray's workers, each of which sees only its own GPU."""
    gpu_count = 0 if machine.device_type == "cpu" else torch.cuda.device_count()
    _check_machine_config(machine, gpu_count)
    gpu_ids = iter(_list_gpu_ids(gpu_count))
    stock_start, stock_spawn = SpawnProcess.start, multiprocessing.spawn

    def start_process(process: SpawnProcess) -> None:
        # Dr.Jit always uses the first visible GPU.
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=next(gpu_ids, "")):
            stock_start(process)

    def spawn_workers(stock_worker: Any, args: tuple[Any, ...], **options: Any) -> Any:
        with mock.patch.object(SpawnProcess, "start", start_process):
            # The first argument is Nerfstudio's training function, whose module takes many seconds to import.
            context = stock_spawn(_run_worker, args[1:], **options)
        _wait_for_workers(context)
        return context

    with mock.patch.object(multiprocessing, "spawn", spawn_workers):
        yield


def _check_machine_config(machine: MachineConfig, gpu_count: int) -> None:
    for flag, count in (("num-devices", machine.num_devices), ("num-machines", machine.num_machines)):
        if count < 1:
            raise UserError(f"--machine.{flag} must be positive, not {count}.")
    if 0 < gpu_count < machine.num_devices:
        raise UserError(f"--machine.num-devices {machine.num_devices} exceeds this machine's GPU count, {gpu_count}.")
    if machine.num_machines > 1 and machine.dist_url == "auto":
        raise UserError(
            f"--machine.num-machines {machine.num_machines} needs --machine.dist-url tcp://HOST:PORT, the address of "
            "the first machine, and a different --machine.machine-rank on each machine."
        )


def _list_gpu_ids(gpu_count: int) -> list[str]:
    """Return the value of CUDA_VISIBLE_DEVICES that selects each visible GPU."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[:gpu_count]
    return [str(index) for index in range(gpu_count)]


def _wait_for_workers(context: Any) -> None:
    # The workers receive Ctrl-C too, and must have time to save.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        while not context.join(grace_period=_SHUTDOWN_TIMEOUT_SECONDS):
            pass
    except multiprocessing.ProcessExitedException as error:
        if error.signal_name == "SIGKILL":
            raise UserError(
                f"training process {error.error_index} was killed, usually for lack of memory. Each process holds "
                "all the data: lower --machine.num-devices or the model's max- options."
            ) from None
        raise SystemExit(abs(error.exit_code)) from None
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _run_worker(
    local_rank: int,
    world_size: int,
    local_device_count: int,
    machine_rank: int,
    dist_url: str,
    config: RunConfig,
    timeout: timedelta,
    device_type: str,
) -> None:
    """Join the process group and train. The parameters are those that Nerfstudio passes to its own worker."""
    rank = machine_rank * local_device_count + local_rank
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        thread_count = max(torch.get_num_threads() // local_device_count, 1)
        torch.set_num_threads(thread_count)
        drjit.set_thread_count(thread_count)
    if dist_url.startswith("tcp://127.0.0.1") and os.path.exists("/sys/class/net/lo"):
        # By default, Gloo listens on the address that the host name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("nccl" if has_gpu else "gloo", dist_url, timeout, world_size, rank)
    comms.LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups(local_device_count)
    with ExitStack() as stack:
        if rank != 0:
            config.vis = "none"  # type: ignore[assignment]
            stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        run_trainer(config, rank)
    distributed.destroy_process_group()
