"""Builds the optimiser: which parameters get which rule and which rate."""

from collections.abc import Set
from typing import Any, Literal

import torch
from torch import nn

from moe_lightning.config.optim import OWN_RATES, OptimConfig
from moe_lightning.errors import require
from moe_lightning.model.embedding import lookup_tables
from moe_lightning.model.head import Head
from moe_lightning.model.roles import parameter_roles
from moe_lightning.training.optim.muon import MuonWithAdamW
from moe_lightning.training.optim.rows import BY_ROWS

Rule = Literal["muon", "adamw", "adamw_without_decay"]


def parameter_rules(model: nn.Module, config: OptimConfig) -> dict[nn.Parameter, Rule]:
    rules: dict[nn.Parameter, Rule] = {}
    for parameter, role in parameter_roles(model).items():
        if config.name == "muon" and role == "hidden_matrix":
            rules[parameter] = "muon"
        elif config.decay_all or role in ("hidden_matrix", "other_weight"):
            rules[parameter] = "adamw"
        else:
            rules[parameter] = "adamw_without_decay"
    return rules


def own_rates(model: nn.Module, config: OptimConfig) -> dict[nn.Parameter, str]:
    """The parameters that do not run at `lr`, each with the setting that it follows instead."""
    names = {parameter: f"{role}_lr" for parameter, role in parameter_roles(model).items()}
    for head in (module for module in model.modules() if isinstance(module, Head)):
        require(
            config.head_lr is None or head.weight is not None,
            "model.optim.head_lr has no matrix to act on, since tie_embeddings is on. Set embedding_lr",
        )
        names |= dict.fromkeys(head.parameters(), "head_lr")
    return {p: name for p, name in names.items() if name in OWN_RATES and getattr(config, name) is not None}


def build_optimizer(
    model: nn.Module, config: OptimConfig, backend: str | None = None
) -> torch.optim.Optimizer:
    """One optimiser for all parameters. Each group keeps its peak rate as `peak_lr`."""
    if backend is None:
        backend = str(getattr(model, "backend", "auto"))
    tables = lookup_tables(model)
    return optimizer_for(parameter_rules(model, config), config, backend, own_rates(model, config), tables)


def optimizer_for(
    rules: dict[nn.Parameter, Rule],
    config: OptimConfig,
    backend: str = "auto",
    rates: dict[nn.Parameter, str] | None = None,
    tables: Set[torch.Tensor] = frozenset(),
) -> torch.optim.Optimizer:
    """`tables` are updated only in the rows that have a gradient."""
    settings: dict[Rule, dict[str, float]] = {
        "adamw": {"lr": config.lr, "weight_decay": config.weight_decay},
        "adamw_without_decay": {"lr": config.lr, "weight_decay": 0.0},
        "muon": {"lr": config.muon_lr, "weight_decay": config.muon_weight_decay, "muon": True},
    }
    groups: list[dict[str, Any]] = []
    rates = rates or {}
    for rule, values in settings.items():
        # torch updates a group in one call, which cannot span the two meshes of expert parallelism.
        alike: dict[tuple[str | None, bool, object], list[nn.Parameter]] = {}
        for parameter in rules:
            if rules[parameter] == rule:
                key = rates.get(parameter), parameter in tables, getattr(parameter, "device_mesh", None)
                alike.setdefault(key, []).append(parameter)
        for (own_rate, is_table, _), parameters in alike.items():
            group: dict[str, Any] = {"params": parameters, **values}
            if own_rate is not None:
                group["lr"] = getattr(config, own_rate)
                group["setting"] = own_rate
            if is_table:
                group[BY_ROWS] = True
            group["peak_lr"] = group["lr"]
            groups.append(group)
    if config.name == "muon" or tables:  # torch's AdamW cannot update single rows
        muon = MuonWithAdamW(groups, betas=config.betas, eps=config.eps, momentum=config.muon_momentum)
        muon.backend = backend
        return muon
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
