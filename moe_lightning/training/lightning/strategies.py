"""Lightning strategies for `ddp`, `fsdp2` and `expert_parallel`."""

import atexit
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, ParallelStrategy, Strategy

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.embedding import lookup_tables
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint.format import in_run_layout
from moe_lightning.runs.checkpoint.write import write_checkpoint
from moe_lightning.shards import is_sharded
from moe_lightning.training.lightning import compat

NAME_THE_NETWORK = "On every machine, set GLOO_SOCKET_IFNAME to the interface that joins them, such as eth0"


class DataParallel(DDPStrategy):
    def __init__(self) -> None:
        # The only buffers are selection biases, which every process updates alike.
        super().__init__(broadcast_buffers=False, gradient_as_bucket_view=True)

    def setup_environment(self) -> None:
        check_host_name(self)
        join_on_loopback(self)
        super().setup_environment()


class Sharded(ModelParallelStrategy):
    """Shards the model by FSDP2. With `expert_parallel`, its experts are shared out among each
    `expert_parallel_size` processes instead."""

    def __init__(self, expert_parallel: bool = False, expert_parallel_size: int | None = None) -> None:
        super().__init__(tensor_parallel_size=1)
        self.name = "expert_parallel" if expert_parallel else "fsdp2"
        self.expert_parallel_size = expert_parallel_size

    def setup_environment(self) -> None:
        check_host_name(self)
        join_on_loopback(self)
        compat.shard_over_all_processes(self)
        super().setup_environment()

    def build(self, arch: Architecture, backend: str, seed: int, dtype: torch.dtype) -> CausalLM:
        from moe_lightning.parallel.sharding import build_sharded  # DTensor takes a second to import

        group = expert_group_size(self.name, arch, self.world_size, self.expert_parallel_size)
        is_mixed = self.precision_plugin.precision == "bf16-mixed"
        return build_sharded(arch, backend, seed, self.root_device, dtype, group, is_mixed)

    def setup(self, trainer: Trainer) -> None:
        tables = lookup_tables(trainer.lightning_module)  # their gradients are exchanged by rows
        for name, parameter in trainer.lightning_module.named_parameters():
            is_whole = not is_sharded(parameter) and parameter not in tables
            if parameter.requires_grad and is_whole:  # each process would train its own
                raise UserError(f"{self.name} shards only what configure_model builds, not {name}. Use ddp")
        super().setup(trainer)

    def average_expert_gradients(self, model: CausalLM) -> None:
        from moe_lightning.parallel.sharding import average_expert_gradients

        average_expert_gradients(model)

    # Lightning's own would go through torch's distributed checkpoint, whose metadata is a pickle.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self.lightning_module.state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        write_checkpoint(Path(filepath), in_run_layout(checkpoint), self.global_rank)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)


def reshard(trainer: Trainer, model: CausalLM) -> None:
    """FSDP keeps the embeddings and the head whole after a forward pass, for a backward pass to come."""
    if isinstance(trainer.strategy, Sharded):
        model.reshard()  # type: ignore[operator]


@contextmanager
def between_steps(trainer: Trainer, model: CausalLM, is_compiled: bool) -> Iterator[None]:
    """For forward passes outside training, which are not worth compiling and have no backward pass."""
    with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext():
        yield
    reshard(trainer, model)


def runs_the_model(trainer: Trainer) -> bool:
    """Whether this process takes part in a forward pass for the logs. A sharded model needs them all."""
    return trainer.is_global_zero or isinstance(trainer.strategy, Sharded)


def check_host_name(strategy: DataParallel | Sharded) -> None:
    """Gloo, which also runs beside NCCL, tells the other machines whatever the host name resolves to."""

    def is_loopback(host: str) -> bool:
        try:
            address = socket.getaddrinfo(host, None)[0][4][0]
        except OSError:  # gloo then takes loopback
            return True
        return ipaddress.ip_address(address).is_loopback

    if strategy.num_nodes == 1 or os.environ.get("GLOO_SOCKET_IFNAME") or not strategy.cluster_environment:
        return
    host = socket.gethostname()
    if is_loopback(host) and not is_loopback(strategy.cluster_environment.main_address):
        raise UserError(
            f"other machines cannot reach {host}, since that name resolves to loopback or to nothing here. "
            + NAME_THE_NETWORK
        )


def join_on_loopback(strategy: DataParallel | Sharded) -> None:
    """When Lightning starts all processes on one machine, meet on loopback: torch would listen everywhere."""
    environment = strategy.cluster_environment
    if dist.is_initialized() or strategy.num_nodes > 1 or not isinstance(environment, LightningEnvironment):
        return
    strategy.set_world_ranks()
    rank = strategy.global_rank
    world = strategy.world_size
    port = environment.main_port
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    store = dist.TCPStore("127.0.0.1", port, world, is_master=rank == 0, master_listen_fd=listener)
    backend = "nccl" if strategy.root_device.type == "cuda" else "gloo"
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    atexit.register(_leave_process_group)


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def is_launched_externally(strategy: Strategy) -> bool:
    environment = strategy.cluster_environment if isinstance(strategy, ParallelStrategy) else None
    return environment is not None and environment.creates_processes_externally


def expert_group_size(
    strategy: object, arch: Architecture, processes: int, requested: int | None
) -> int | None:
    """Over how many processes a layer's experts are spread. None without expert parallelism."""
    if strategy != "expert_parallel" or arch.moe is None:
        return None
    size = processes if requested is None else requested
    if size < 1 or processes % size:
        raise UserError(f"expert_parallel_size ({size}) must divide the number of processes ({processes})")
    for layer, moe in zip(arch.moe_layers, arch.moe_settings, strict=True):
        section = f"moe.by_layer.{layer}" if "num_experts" in arch.moe.by_layer.get(layer, {}) else "moe"
        if moe.num_experts % size:
            raise UserError(
                f"{size} processes cannot share model.arch.{section}.num_experts={moe.num_experts} evenly. "
                "Set --expert_parallel_size to a number that divides it, or use --trainer.strategy=fsdp2"
            )
    return size
