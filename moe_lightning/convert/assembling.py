"""A model from an architecture and weights that are at hand."""

from torch import Tensor

from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM


def assemble(arch: Architecture, state: dict[str, Tensor], backend: str = "auto") -> CausalLM:
    """The model takes these very tensors, and is in eval mode."""
    if arch.own_classes:  # they may hold state that only their constructors make
        model = CausalLM(arch, backend, seed=0).to(state["token_embedding.weight"].device)
    else:
        model = skeleton(arch, backend)
    model.load_state_dict(state, assign=True)
    return model.eval()
