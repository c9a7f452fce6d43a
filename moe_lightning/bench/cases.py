"""What is timed: a model, a batch, and the settings that all contenders share."""

import re
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture, MoEConfig

VOCABULARY = 256  # for a model whose settings name no vocabulary size
SHAPE_FORMS = (
    "width,expert_hidden,experts,top_k, optionally followed by batch_size "
    "or by layers,vocabulary,batch_size,context"
)
CPU_SHAPES = [
    "128,256,8,2",
    "256,512,8,2",
    "128,64,32,4",
    "256,128,64,8",
    "64,128,8,2,2,216,32,128",  # the size of `characters`; the rest have vocabularies of a realistic size
    "256,128,64,8,4,8192,8,256",
    "512,256,32,4,4,16384,4,512",
    "768,1024,8,2,2,32000,2,512",
]
GPU_SHAPES = ["768,256,128,8,40", "1536,1024,32,2,24"]  # ScatterMoE's rates are published for these
HEAD_WIDTH = 64
SCALED_EXPERT_COUNTS = (8, 32, 128)
DTYPES = {"64": torch.float64, "32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Case:
    arch: Architecture
    batch_size: int
    device: torch.device
    precision: str = "32-true"  # as Lightning names it
    optim: OptimConfig = field(default_factory=OptimConfig)
    backend: str = "auto"
    compile: bool = False
    checkpointing: bool = False
    skewed: bool = False  # whether a layer's input sends most tokens to a few experts
    also_mixed: bool = False  # whether a step is also timed in bf16-mixed
    compile_transformers: bool = False  # whether transformers' step is also timed under torch.compile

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
    def is_mixed(self) -> bool:
        return self.precision.endswith("mixed")

    @property
    def product_dtype(self) -> torch.dtype:
        """The type in which matrix products are computed."""
        return DTYPES[self.precision.partition("-")[0]]

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.is_mixed else self.product_dtype

    def in_each_precision(self) -> list["Case"]:
        if self.also_mixed:
            return [self, replace(self, precision="bf16-mixed")]
        return [self]

    def autocast(self) -> torch.autocast:
        dtype = self.product_dtype if self.is_mixed else None
        return torch.autocast(self.device.type, dtype, enabled=self.is_mixed)

    def batch(self) -> tuple[Tensor, Tensor]:
        """Random inputs and targets, which are the same at every call."""
        assert self.arch.vocab_size is not None
        generator = torch.Generator().manual_seed(0)
        size = (2, self.batch_size, self.arch.context_length)
        inputs, targets = torch.randint(self.arch.vocab_size, size, generator=generator).to(self.device)
        return inputs, targets

    def with_shape(self, shape: str) -> "Case":
        """This case with a model like Mixtral of that shape, which has one of the `SHAPE_FORMS`."""
        width, hidden, experts, top_k, *rest = _parse_shape(shape)
        is_whole_heads = width % HEAD_WIDTH == 0
        heads = 4
        if len(rest) == 4:
            layers, vocabulary, batch_size, context = rest
            if is_whole_heads:
                heads = max(2, width // HEAD_WIDTH)
        else:
            on_cpu = self.device.type == "cpu"
            layers = 4
            vocabulary = VOCABULARY
            batch_size = rest[0] if rest else self.batch_size
            context = 128 if on_cpu else 1024
            if is_whole_heads and not on_cpu:
                heads = width // HEAD_WIDTH
        arch = Architecture(
            vocab_size=vocabulary,
            d_model=width,
            n_layers=layers,
            n_heads=heads,
            context_length=context,
            d_ff=hidden * top_k,
            moe=MoEConfig(experts, top_k, d_expert=hidden),
        )
        return replace(self, arch=arch, batch_size=batch_size)

    def scaled(self) -> list["Case"]:
        """This case with 8, 32 and 128 experts at the same active size, then with ten times the tokens."""
        moe = self.arch.moe
        if moe is None:
            return []
        cases = []
        for experts in SCALED_EXPERT_COUNTS:
            per_group, left_over = divmod(experts, moe.router.groups)
            router_can_choose = left_over == 0 and per_group * moe.router.top_groups >= moe.top_k
            if router_can_choose:
                arch = replace(self.arch, moe=replace(moe, num_experts=experts))
                cases.append(replace(self, arch=arch))
        cases.append(replace(self, batch_size=10 * self.batch_size))
        return cases


def _parse_shape(shape: str) -> list[int]:
    fields = shape.split(",")
    are_positive_integers = all(re.fullmatch(r"[1-9][0-9]*", field) for field in fields)
    if not are_positive_integers or len(fields) not in (4, 5, 8):
        raise UserError(f"--shapes takes {SHAPE_FORMS}, as in 128,256,8,2, not {shape!r}")
    return [int(field) for field in fields]
