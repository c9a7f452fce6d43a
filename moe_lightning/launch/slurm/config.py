"""What each job asks of the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import UserError, require

# The launcher sets these of sbatch's options itself.
RESERVED_OPTIONS = {
    "array",
    "job-name",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "output",
    "error",
    "signal",
    "time",
}
GPU_ACCELERATORS = ("cuda", "gpu")
CORES_FOR_A_GPU = 4  # its process launches kernels, loads batches and, with several GPUs, communicates
LONGEST_WARNING_SECONDS = 300
REQUEUE_SECONDS = 15  # of the time after the warning, this much is kept for requeueing the job


@dataclass(frozen=True)
class SlurmConfig:
    """What each job asks for under --launcher=slurm. Most settings that are null take the site's default.

    Args:
        partition: The value of sbatch's --partition.
        account: The value of sbatch's --account.
        qos: The value of sbatch's --qos.
        constraint: The value of sbatch's --constraint. If the nodes differ, choose one kind of node, since
            times from different kinds cannot be compared.
        minutes: A job's time limit. A run that takes longer writes a checkpoint, is requeued, and continues.
        cpus: The number of cores for each job. By default there is one for each process and each loader
            worker, and at least four for each GPU.
        gpus: The number of GPUs for each job. By default it is trainer.devices if trainer.accelerator is
            cuda, and 0 if that is cpu. If that is auto, this setting must be given.
        memory_gb: The memory for each job, in GiB.
        at_once: The largest number of an array's jobs that run at the same time.
        setup: Shell commands that each job runs first, such as `module load cuda`.
        options: Any other options for sbatch, by their long names.
    """

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    minutes: int = 60
    cpus: int | None = None
    gpus: int | None = None
    memory_gb: float | None = None
    at_once: int = 256
    setup: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        minimums = {"minutes": 3, "cpus": 1, "gpus": 0, "memory_gb": 0.001, "at_once": 1}
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UserError(f"slurm.{name} must be at least {minimum}, not {value}")
        for name in self.options:
            option = name.replace("_", "-")
            if option in RESERVED_OPTIONS:
                raise UserError(f"slurm.options cannot set {option}, because the study sets it. Leave it out")
            require(option != "cpus-per-task", "slurm.options cannot set cpus-per-task. Use slurm.cpus")

    @property
    def gpu_options(self) -> list[str]:
        """Those of `options` that ask for GPUs, as a site's own manual may have it."""
        return [
            f"--{name}={value}"
            for name, value in self.options.items()
            if name.startswith("gpus") or (name == "gres" and "gpu" in str(value))
        ]

    @property
    def warning_seconds(self) -> int:
        """How long before its time limit a job is warned. SLURM may warn up to a minute earlier than that."""
        return min(LONGEST_WARNING_SECONDS, 60 * self.minutes // 3)

    @property
    def checkpoint_seconds(self) -> int:
        """How long a run that has been warned may take to write its checkpoint."""
        return self.warning_seconds - REQUEUE_SECONDS

    def sized_for(self, runs: Sequence[RunConfig], devices: int) -> "SlurmConfig":
        """With the GPUs and cores that these runs need, where each has up to `devices` processes."""
        gpus = self._gpus_for(runs, devices)
        cpus = self.cpus
        if cpus is None:
            workers = max(run.to_dict()["data"].get("num_workers") or 0 for run in runs)
            fewest = CORES_FOR_A_GPU if gpus or self.gpu_options else 1
            cpus = devices * max(fewest, 1 + workers)
        require(
            cpus >= devices,
            f"slurm.cpus={cpus} is too few for a run of {devices} processes. Raise it, or leave it out",
        )
        return replace(self, cpus=cpus, gpus=gpus)

    def _gpus_for(self, runs: Sequence[RunConfig], devices: int) -> int:
        if self.gpu_options:
            require(
                not self.gpus, f"slurm.gpus and the option {self.gpu_options[0]} both ask for GPUs. Keep one"
            )
            return 0
        needs_gpus = any(run.trainer.accelerator in GPU_ACCELERATORS for run in runs)
        if self.gpus is None:
            require(
                needs_gpus or all(run.trainer.accelerator == "cpu" for run in runs),
                "a job gets a GPU only if it asks for one, and trainer.accelerator does not say whether to. "
                f"Add --slurm.gpus={devices}, or --slurm.gpus=0 to train on the CPU",
            )
            return devices if needs_gpus else 0
        if needs_gpus or self.gpus > 0:
            require(
                self.gpus >= devices,
                f"slurm.gpus={self.gpus} is too few for a run on trainer.devices={devices}. "
                f"Set --slurm.gpus={devices}",
            )
        require(
            self.gpus <= devices or all(run.trainer.devices != "auto" for run in runs),
            f"slurm.gpus={self.gpus} asks for more GPUs than a run uses. Set --trainer.devices too",
        )
        return self.gpus

    def describe(self) -> str:
        """What a job asks for, once it has been `sized_for` its runs."""
        gpus = " ".join(self.gpu_options) or f"--gpus-per-node={self.gpus}"
        return f"{gpus} --cpus-per-task={self.cpus} --time={self.minutes}"

    def submitit_parameters(self) -> dict[str, Any]:
        # Spelt as submitit spells them, an option replaces its own and does not stand beside it.
        options = {name.replace("-", "_"): value for name, value in self.options.items()}
        memory = None if self.memory_gb is None else f"{round(1024 * self.memory_gb)}M"
        return {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            # From SLURM 22.05 to 23.02, srun does not take the job's cores unless it is told.
            "setup": [f"export SRUN_CPUS_PER_TASK={self.cpus}", *self.setup],
            "time": self.minutes,
            "cpus_per_task": self.cpus,
            "gpus_per_node": self.gpus or None,
            "mem": memory,
            "array_parallelism": self.at_once,
            "stderr_to_stdout": True,
            "wckey": None,
            "additional_parameters": {"signal": f"USR1@{self.warning_seconds}", "requeue": True, **options},
        }
