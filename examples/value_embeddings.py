"""Each layer has a table of the token, whose row is added to attention's values.

--model.arch.parts.attention.class_path=examples.value_embeddings.ValueEmbeddings
"""

import torch
import torch.nn.functional as F

from moe_lightning import Attention


class ValueEmbeddings(Attention):
    def __init__(self, arch, layer):
        super().__init__(arch, layer)
        self.table = torch.nn.Embedding(arch.vocab_size, arch.kv_heads * arch.d_head)
        torch.nn.init.normal_(self.table.weight, std=arch.init_std)

    def project(self, x, context):
        qkv = super().project(x, context)  # [batch, time, width], and the values come last
        values = self.table(context.token_ids).to(qkv.dtype)
        return qkv + F.pad(values, (qkv.shape[-1] - values.shape[-1], 0))
