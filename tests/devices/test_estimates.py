"""`describe` against what one process really holds, on torch's fake process group, which sends nothing."""

from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from moe_lightning.bench.timing import peak_bytes
from moe_lightning.kernels import cross_entropy
from moe_lightning.kernels.native import library
from moe_lightning.shards import local
from moe_lightning.training.fitting import activations
from moe_lightning.training.fitting.describing import describe_job
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.optim.building import build_optimizer

MODEL = {"vocab_size": 256, "d_model": 64, "n_layers": 6, "n_heads": 2, "context_length": 16, "d_ff": 128}
FSDP = ["--trainer.strategy=fsdp2", "--trainer.devices=8"]
EXPERT_PARALLEL = ["--trainer.strategy=expert_parallel", "--trainer.devices=8"]
MIXED = "--trainer.precision=bf16-mixed"
ACCUMULATED = "--trainer.accumulate_grad_batches=2"
FOUR_TIMES = "--trainer.accumulate_grad_batches=4"


class Held(NamedTuple):
    peak: int
    kept_for_backward: int  # beside the weights themselves
    parameters: int  # the whole model's number of them
    router_dtypes: set[torch.dtype]


@pytest.fixture
def as_on_a_card(monkeypatch):
    """Eight processes, torch's own operators, and chunks of the loss that a small model reaches."""
    monkeypatch.setattr(library, "LIBRARY", None)
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK_LOGITS", 2**16)
    monkeypatch.setattr(activations, "GPU_CHUNK_LOGITS", 2**16)
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


def set_up(*flags):
    model = [f"--model.arch.{name}={value}" for name, value in MODEL.items()]
    usual = ["--model.arch.moe.num_experts=16", "--data.batch_size=1", "--trainer.accelerator=cpu"]
    return RunSetup.from_argv([*model, *usual, *flags])


def measure(setup):
    """Two steps, in the order in which Lightning takes them."""
    trainer = setup.build_trainer()
    module = setup.build_module(setup.config.arch)
    module.trainer = trainer
    shape = (setup.config.data.batch_size, setup.config.arch.context_length)
    ids = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    saved = {}
    router_dtypes = set()

    def keep(tensor):
        saved[id(tensor)] = tensor
        return tensor

    def forward():
        with trainer.precision_plugin.forward_context():
            return module.model(ids, targets=ids).loss

    def train():
        with trainer.precision_plugin.module_init_context():
            module.configure_model()
        optimizer = build_optimizer(module.model, setup.config.model.optim)
        for _ in range(2):
            for micro_batch in range(trainer.accumulate_grad_batches):
                loss = forward()
                if micro_batch == 0:
                    optimizer.zero_grad()
                loss.backward()
            optimizer.step()

    peak = peak_bytes(train, torch.device("cpu"))
    for layer in module.model.moe_layers():
        layer.router.register_forward_pre_hook(lambda router, _: router_dtypes.add(router.weight.dtype))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    weights = {local(weight).untyped_storage().data_ptr() for weight in module.model.parameters()}
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved.values()}
    kept = sum(size for address, size in storages.items() if address not in weights)
    return Held(peak, kept, sum(weight.numel() for weight in module.model.parameters()), router_dtypes)


def test_fsdp2_in_mixed_precision_keeps_no_copy_of_the_model_and_routes_in_float32(as_on_a_card):
    held = measure(set_up(*FSDP, MIXED))
    assert held.kept_for_backward / held.parameters < 0.5  # in bytes. A copy in bfloat16 would add 2
    assert held.router_dtypes == {torch.float32}


@pytest.mark.parametrize(
    "flags",
    [
        FSDP,
        [*FSDP, MIXED],
        [*FSDP, MIXED, ACCUMULATED, "--data.batch_size=8", "--model.arch.norm=layernorm"],
        [*FSDP, MIXED, "--data.batch_size=32", "--model.activation_checkpointing=true"],
        [*FSDP, MIXED, "--model.arch.vocab_size=8192", "--model.arch.tie_embeddings=true"],
        [*EXPERT_PARALLEL, MIXED, ACCUMULATED, "--data.batch_size=8", "--model.arch.qk_norm=head"],
        [MIXED, "--data.batch_size=32", "--model.optim.name=muon", "--model.arch.vocab_size=4096"],
    ],
    ids=lambda flags: " ".join(flag.rpartition(".")[2] for flag in flags),
)
def test_describe_is_within_a_tenth_of_what_a_process_holds(as_on_a_card, flags):
    setup = set_up(*flags)
    needs = describe_job(setup).needs
    held = measure(setup)
    assert needs.memory_bytes == pytest.approx(held.peak, rel=0.1)
    if not setup.config.model.activation_checkpointing:  # with it, the estimate has one recomputed block too
        assert needs.activation_bytes + needs.cast_bytes == pytest.approx(held.kept_for_backward, rel=0.1)


@pytest.mark.parametrize(
    "config, flags, gibibytes, tokens",
    [
        ("tinystories", ["--model.arch.vocab_size=4096"], 8, 2**14),
        ("fineweb_edu", ["--model.arch.vocab_size=50257", "--data.batch_size=16", FOUR_TIMES], 12, 2**16),
        ("one_gpu", [], 24, 2**17),
        ("one_gpu", ["--data.batch_size=64", ACCUMULATED], 80, 2**17),
        ("eight_gpus", [], 80, 2**19),
        ("olmoe_1b_7b", [], 80, 2**22),
    ],
)
def test_the_guides_configs_fill_their_cards_and_leave_a_fifth(config, flags, gibibytes, tokens):
    setup = RunSetup.from_argv([f"--config={config}", *flags])
    job = describe_job(setup)
    share = job.needs.memory_bytes / (gibibytes * 2**30)
    assert share < 0.8
    assert share > 0.5 or setup.config.trainer.accumulate_grad_batches == 1
    assert job.figures["tokens"] // job.figures["steps"] == tokens
