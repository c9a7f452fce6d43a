"""Count a config's parameters and FLOPs, and estimate what training it needs of each device.

No weights are allocated, and the devices need not be present. With no --config it describes the quickstart.
"""

from dataclasses import asdict

from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import add_json_flag
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.training.fitting.describing import describe_job
from moe_lightning.training.fitting.setup import RunSetup

LABELS = {
    "parameter_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimiser state",
    "gathered_bytes": "gathered weights",
    "cast_bytes": "16-bit copies",
    "activation_bytes": "activations",
    "memory_bytes": "memory at the peak",
    "exchanged_bytes_per_step": "sent per step",
}


def main(argv: list[str]) -> None:
    setup = RunSetup.for_training(read_arguments(argv), "describe", __doc__, add_json_flag)
    job = describe_job(setup)
    needs = asdict(job.needs)
    if setup.flags.json:
        print_json({**job.figures, "precision": job.precision, **needs})
        return
    print_fields(job.figures)
    conditions = f"strategy {setup.config.trainer.strategy}, {job.precision}, batches of {job.batch_size}"
    print(f"\nestimates for each device ({conditions})")
    print_fields({f"  {LABELS[key]}": f"{size / 2**20:>10,.1f} MiB" for key, size in needs.items()})
