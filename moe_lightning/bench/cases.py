"""What is timed: a model, a batch, and the settings that all contenders share."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture, MoEConfig
from moe_lightning.training.optim import OptimConfig

VOCABULARY = 256
CPU_SHAPES = ["128,256,8,2", "256,512,8,2", "128,64,32,4", "256,128,64,8"]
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
        """A Mixtral of 4 layers, from "width,expert hidden,experts,top_k" and, if it follows, ",batch"."""
        if not re.fullmatch(r"[1-9][0-9]*(,[1-9][0-9]*){3,4}", shape):
            raise UserError(
                f"--shapes takes width,expert_hidden,experts,top_k, as in 128,256,8,2, not {shape!r}"
            )
        width, hidden, experts, top_k, *batch = map(int, shape.split(","))
        on_cpu = self.device.type == "cpu"
        arch = Architecture(
            vocab_size=VOCABULARY,
            d_model=width,
            n_heads=4 if on_cpu or width % 64 else width // 64,
            context_length=128 if on_cpu else 1024,
            d_ff=hidden * top_k,
            moe=MoEConfig(experts, top_k, d_expert=hidden),
        )
        return replace(self, arch=arch, batch_size=batch[0] if batch else self.batch_size)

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
