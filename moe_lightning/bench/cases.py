"""What is timed: a model, a batch, and the settings that all contenders share."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture, MoEConfig

VOCABULARY = 256
CPU_SHAPES = ["128,256,8,2", "256,512,8,2", "128,64,32,4", "256,128,64,8"]
# The quickstart's size, and then real vocabularies.
CPU_SHAPES += ["64,128,8,2,2,216,32,128", "256,128,64,8,4,8192,8,256"]
CPU_SHAPES += ["512,256,32,4,4,16384,4,512", "768,1024,8,2,2,32000,2,512"]
SHAPE_FORMS = "width,expert_hidden,experts,top_k, and then batch_size or layers,vocabulary,batch_size,context"
GPU_SHAPES = ["768,256,128,8,40", "1536,1024,32,2,24"]  # those for which ScatterMoE's rates are published
DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Case:
    arch: Architecture
    batch_size: int
    device: torch.device
    precision: str = "32-true"  # Lightning's name
    optim: OptimConfig = field(default_factory=OptimConfig)
    backend: str = "auto"
    compile: bool = False
    checkpointing: bool = False
    skewed: bool = False
    also_mixed: bool = False  # a step is timed in bf16-mixed too
    compile_transformers: bool = False  # and transformers' step compiled too

    @property
    def shape(self) -> str:
        arch = self.arch
        if arch.moe is None:
            return f"{arch.d_model},{arch.d_ff}"
        return f"{arch.d_model},{arch.d_expert},{arch.moe.num_experts},{arch.moe.top_k}"

    @property
    def tokens(self) -> int:
        return self.batch_size * self.arch.context_length

    @property
    def product_dtype(self) -> torch.dtype:
        return DTYPES[self.precision.partition("-")[0]]

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.precision.endswith("mixed") else self.product_dtype

    def in_each_precision(self) -> list["Case"]:
        return [self, replace(self, precision="bf16-mixed")] if self.also_mixed else [self]

    def autocast(self) -> torch.autocast:
        mixed = self.precision.endswith("mixed")
        return torch.autocast(self.device.type, self.product_dtype if mixed else None, enabled=mixed)

    def batch(self) -> tuple[Tensor, Tensor]:
        """Random inputs and targets, the same at every call."""
        assert self.arch.vocab_size is not None
        size, generator = (2, self.batch_size, self.arch.context_length), torch.Generator().manual_seed(0)
        inputs, targets = torch.randint(self.arch.vocab_size, size, generator=generator).to(self.device)
        return inputs, targets

    def with_shape(self, shape: str) -> "Case":
        """A Mixtral, from one of `SHAPE_FORMS`."""
        if not re.fullmatch(r"[1-9][0-9]*(,[1-9][0-9]*)*", shape) or shape.count(",") not in (3, 4, 7):
            raise UserError(f"--shapes takes {SHAPE_FORMS}, as in 128,256,8,2, not {shape!r}")
        width, hidden, experts, top_k, *rest = map(int, shape.split(","))
        on_cpu = self.device.type == "cpu"
        if len(rest) == 4:
            layers, vocabulary, batch, context = rest
            heads = 4 if width % 64 else max(2, width // 64)
        else:
            layers, vocabulary, context = 4, VOCABULARY, 128 if on_cpu else 1024
            batch, heads = rest[0] if rest else self.batch_size, 4 if on_cpu or width % 64 else width // 64
        arch = Architecture(
            vocab_size=vocabulary,
            d_model=width,
            n_layers=layers,
            n_heads=heads,
            context_length=context,
            d_ff=hidden * top_k,
            moe=MoEConfig(experts, top_k, d_expert=hidden),
        )
        return replace(self, arch=arch, batch_size=batch)

    def scaled(self) -> list["Case"]:
        """The same active parameters among 8 to 128 experts, and then ten times the tokens."""
        moe = self.arch.moe
        if moe is None:
            return []
        counts = [
            n
            for n in (8, 32, 128)
            if n % moe.router.groups == 0 and n // moe.router.groups * moe.router.top_groups >= moe.top_k
        ]
        cases = [replace(self, arch=replace(self.arch, moe=replace(moe, num_experts=n))) for n in counts]
        return [*cases, replace(self, batch_size=10 * self.batch_size)]
