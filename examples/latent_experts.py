"""The router and the experts work in a space that is narrower than the model.

--model.arch.parts.moe.class_path=examples.latent_experts.LatentExperts
"""

import dataclasses

import torch

from moe_lightning import MoELayer


class LatentExperts(MoELayer):
    def __init__(self, arch, layer, shrink: int = 2):
        width = arch.d_model // shrink
        super().__init__(dataclasses.replace(arch, d_model=width), layer)
        self.down = torch.nn.Linear(arch.d_model, width, bias=False)
        self.up = torch.nn.Linear(width, arch.d_model, bias=False)

    def forward(self, x, *args, **kwargs):
        y, routing = super().forward(self.down(x), *args, **kwargs)
        return self.up(y), routing
