"""Lightning strategies for `ddp`, `fsdp2` and `expert_parallel`."""

import atexit
import os
import socket
import sys
import threading
import time
from typing import Any

import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, ParallelStrategy

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture

SHARDED = ("fsdp2", "expert_parallel")


class DataParallel(DDPStrategy):
    def __init__(self) -> None:
        # The only buffers are selection biases, which every process updates alike.
        super().__init__(broadcast_buffers=False, gradient_as_bucket_view=True)

    def setup_environment(self) -> None:
        join_on_loopback(self)
        super().setup_environment()


class Sharded(ModelParallelStrategy):
    """Tells the module to shard itself: its experts over `expert_group` processes, the rest by FSDP2."""

    def __init__(self, expert_group: int | None = None) -> None:
        super().__init__(tensor_parallel_size=1)
        self.expert_group = expert_group

    def setup_environment(self) -> None:
        join_on_loopback(self)
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()


def join_on_loopback(strategy: Any) -> None:
    """When Lightning starts all processes on one machine, meet on loopback: torch would listen everywhere."""
    environment = strategy.cluster_environment
    if dist.is_initialized() or strategy.num_nodes > 1 or not isinstance(environment, LightningEnvironment):
        return
    strategy.set_world_ranks()
    rank, world, port = strategy.global_rank, strategy.world_size, environment.main_port
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    store = dist.TCPStore("127.0.0.1", port, world, is_master=rank == 0, master_listen_fd=listener)
    backend = "nccl" if strategy.root_device.type == "cuda" else "gloo"
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def is_launched_externally(strategy: Any) -> bool:
    environment = strategy.cluster_environment if isinstance(strategy, ParallelStrategy) else None
    return environment is not None and environment.creates_processes_externally


def exit_with_parent(parent: int) -> None:
    """Lightning ends the job when a child dies, but its children would wait for a dead parent."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def expert_group_size(strategy: Any, arch: Architecture, processes: int, requested: int | None) -> int | None:
    """Over how many processes a layer's experts are spread. None without expert parallelism."""
    if strategy != "expert_parallel" or arch.moe is None:
        return None
    size = processes if requested is None else requested
    if size < 1 or processes % size:
        raise UserError(f"expert_parallel_size ({size}) must divide the number of processes ({processes})")
    if arch.moe.num_experts % size:
        raise UserError(
            f"{size} processes cannot share model.arch.moe.num_experts={arch.moe.num_experts} evenly. "
            "Set --expert_parallel_size to a number that divides it, or use --trainer.strategy=fsdp2"
        )
    return size
