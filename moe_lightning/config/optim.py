"""The `model.optim` settings."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from moe_lightning.errors import require, require_positive
from moe_lightning.setting import Effect, setting

OWN_RATES = ("router_lr", "embedding_lr", "head_lr")


@dataclass(frozen=True)
class OptimConfig:
    """The optimiser and its schedule.

    Args:
        name: muon uses Muon for the blocks' matrices, and AdamW for embeddings, norms, routers and the head.
        lr: AdamW's peak learning rate.
        muon_lr: Muon's peak learning rate.
        betas: AdamW's decay rates for its two moments.
        eps: What AdamW adds to its denominator.
        muon_momentum: Muon's Nesterov momentum.
        weight_decay: AdamW's decoupled weight decay.
        muon_weight_decay: Muon's decoupled weight decay.
        decay_all: Decay norms, biases, embeddings and routers too, as torch's AdamW does by default.
        schedule: After the warm-up: cosine, linear, constant, or wsd (stable, then a linear decay).
        warmup_steps: Steps of linear warm-up. null: warmup_fraction of the run.
        warmup_fraction: The warm-up as a part of the run, if warmup_steps is null.
        decay_fraction: The last part of the run in which wsd decays.
        final_lr_fraction: The rate at the end of a decay, as a part of the peak.
        router_lr: The routers' peak rate. null: lr.
        embedding_lr: The embeddings' peak rate, and so a tied head's. null: lr.
        head_lr: The head's peak rate. null: lr.
    """

    name: Literal["adamw", "muon"] = setting("adamw", Effect.FIXED)
    lr: float = 0.003
    muon_lr: float = 0.02
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    muon_momentum: float = 0.95
    weight_decay: float = 0.1
    muon_weight_decay: float = 0.0
    decay_all: bool = False
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: int | None = None
    warmup_fraction: float = 0.05
    decay_fraction: float = 0.2
    final_lr_fraction: float = 0.1
    router_lr: float | None = None
    embedding_lr: float | None = None
    head_lr: float | None = None

    def __post_init__(self) -> None:
        name = "model.optim"
        require_positive(self, name, "lr", "muon_lr", "eps", *OWN_RATES)
        for key in ("warmup_fraction", "decay_fraction", "final_lr_fraction"):
            require(0 <= getattr(self, key) <= 1, f"{name}.{key} must be from 0 to 1")
        for key in ("weight_decay", "muon_weight_decay", "warmup_steps"):
            require((getattr(self, key) or 0) >= 0, f"{name}.{key} must be 0 or more")
        require(all(0 <= beta < 1 for beta in self.betas), f"{name}.betas must be at least 0 and below 1")
        require(0 <= self.muon_momentum < 1, f"{name}.muon_momentum must be at least 0 and below 1")

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "betas": list(self.betas)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "OptimConfig":
        return cls(**{**values, "betas": tuple(values.get("betas", cls.betas))})

    def lr_factor(self, step: int, max_steps: int) -> float:
        """The rate of optimiser step `step` (from 0) over the peak. It has no state to save or restore."""
        warmup = self.warmup_steps
        if warmup is None:
            warmup = round(self.warmup_fraction * max_steps)
        if step < warmup:
            return (step + 1) / warmup
        if self.schedule == "constant":
            return 1.0
        decay_start = warmup
        if self.schedule == "wsd":
            decay_start = max(warmup, round((1 - self.decay_fraction) * max_steps))
        progress = min(1.0, max(0, step - decay_start) / max(1, max_steps - decay_start))
        left = (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
        return self.final_lr_fraction + (1 - self.final_lr_fraction) * left
