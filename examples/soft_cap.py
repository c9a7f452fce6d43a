"""Keeps the logits between -cap and cap, as Gemma 2 does.

--model.arch.parts.head.class_path=examples.soft_cap.SoftCap
"""

import torch

from moe_lightning import Head


class SoftCap(Head):
    def __init__(self, arch, cap: float = 15.0):
        super().__init__(arch)
        self.cap = cap

    def forward(self, hidden, embedding):
        return self.cap * torch.tanh(super().forward(hidden, embedding) / self.cap)
