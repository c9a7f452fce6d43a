"""One pool of experts for all layers. Each layer keeps a router of its own.

--model.arch.parts.block.class_path=examples.expert_pool.PooledBlock
"""

from moe_lightning import Block, MoELayer


class PooledBlock(Block):
    def tie_weights(self, earlier):
        layers = [block.ffn for block in earlier if isinstance(block.ffn, MoELayer)]
        if layers and isinstance(self.ffn, MoELayer):
            self.ffn.experts = layers[0].experts
