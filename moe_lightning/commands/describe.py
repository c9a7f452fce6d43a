"""Count a config's parameters and FLOPs, and estimate what training it needs of each device.

No weights are allocated, and the devices need not be present.
"""

from typing import Any

import torch

from moe_lightning.commands.output import print_fields, print_json
from moe_lightning.commands.parsing import add_json_flag
from moe_lightning.commands.settings import read_settings
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.vocabulary import ready_tokenizer
from moe_lightning.errors import require
from moe_lightning.model.accounting import measure, twin_mismatch
from moe_lightning.training.estimates import estimate_run
from moe_lightning.training.lightning.trainer import precision_name
from moe_lightning.training.summary import describe_model


def count_processes(trainer: dict[str, Any]) -> int:
    devices = trainer["devices"]
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    if isinstance(devices, list):
        devices = len(devices)
    elif devices in ("auto", -1, "-1"):
        devices = (
            1 if (devices, trainer["strategy"]) == ("auto", "auto") else max(1, torch.cuda.device_count())
        )
    return int(devices) * trainer["num_nodes"]


def main(argv: list[str]) -> None:
    settings = read_settings(argv, "describe", __doc__, add_json_flag)
    values, trainer, data = settings.values, settings.values["trainer"], settings.datamodule
    require(isinstance(data, CorpusDataModule), "describe needs data.batch_size. Leave out your DataModule")
    assert isinstance(data, CorpusDataModule)
    arch = settings.arch
    if arch.vocab_size is None:
        is_learned = data.tokenizer in ("char", "bpe")  # then the text decides
        arch = settings.open_data() if is_learned else settings.arch_for(ready_tokenizer(data).vocab_size)
    module, processes = settings.build_module(arch), count_processes(trainer)
    windows = data.batch_size * trainer["accumulate_grad_batches"] * processes
    result = {
        **describe_model(arch),
        "steps": trainer["max_steps"],
        "tokens": trainer["max_steps"] * windows * arch.context_length,
        "processes": processes,
    }
    if arch.moe is not None:
        twin = arch.dense_twin()
        result |= {"twin_active_parameters": measure(twin).active_parameters, "twin_d_ff": twin.d_ff}
        result["note"] = twin_mismatch(arch)
    needs = estimate_run(values, module, processes)
    if settings.config.json:
        print_json(result | needs)
        return
    print_fields(result)
    setup = f"strategy {trainer['strategy']}, {precision_name(trainer)}, batches of {data.batch_size}"
    print(f"\nestimates for each device ({setup})")
    names = {
        "parameter_bytes": "weights",
        "gradient_bytes": "gradients",
        "optimizer_bytes": "optimiser state",
        "activation_bytes": "activations",
        "memory_bytes": "memory in all",
        "exchanged_bytes_per_step": "sent per step",
        "gathered_bytes": "gathered weights",
    }
    print_fields({f"  {names[key]}": f"{size / 2**20:>10,.1f} MiB" for key, size in needs.items()})
