"""Subclasses of the module that change its model, with no word of it in model.arch."""

from dataclasses import replace

import torch

from moe_lightning import LanguageModelModule


class Changing(LanguageModelModule):
    is_changed = False

    def configure_model(self):
        super().configure_model()
        if not self.is_changed:
            self.is_changed = True
            self.change(self.model)


class Capped(Changing):
    def change(self, model):
        model.head.register_forward_hook(lambda head, inputs, logits: 2 * torch.tanh(logits / 2))


class OnePool(Changing):
    def change(self, model):
        model.blocks[1].ffn.experts = model.blocks[0].ffn.experts


class WithTable(Changing):
    def change(self, model):
        model.table = torch.nn.Embedding(model.arch.vocab_size, model.arch.d_model)
        model.token_embedding.register_forward_hook(lambda embedding, inputs, x: x + model.table(inputs[0]))


class Rescaled(Changing):
    def change(self, model):
        router = model.routers()[0]
        router.moe = replace(router.moe, router=replace(router.moe.router, scale=1.01))
