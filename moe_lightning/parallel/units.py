"""Which parts of a model FSDP gathers together."""

from collections.abc import Iterable

from torch import nn

from moe_lightning.model.routers import Router

STAY_IN_FLOAT32 = (Router, nn.LayerNorm)  # torch's layer norm takes no weights narrower than its input


def sharing_groups(modules: Iterable[nn.Module]) -> list[list[nn.Module]]:
    """The modules, grouped so that no weight is in two groups. FSDP gathers each group as one."""
    groups: list[list[nn.Module]] = []
    for module in dict.fromkeys(modules):
        weights = set(module.parameters())
        sharing = [group for group in groups if any(weights & set(each.parameters()) for each in group)]
        groups = [group for group in groups if group not in sharing]
        groups.append([each for group in sharing for each in group] + [module])
    return groups


def float32_parts(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """The parts of these blocks whose weights are gathered in float32 in mixed precision too."""
    parts: list[nn.Module] = []
    for block in blocks:
        for module in block.modules():
            is_inside_another = any(module in part.modules() for part in parts)
            if isinstance(module, STAY_IN_FLOAT32) and list(module.parameters()) and not is_inside_another:
                parts.append(module)
    return parts
