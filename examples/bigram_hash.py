"""Routes by a fixed hash of the last two tokens, where HashRouter takes only the last.

--model.arch.moe.router.class_path=examples.bigram_hash.BigramHash
"""

from moe_lightning import HashRouter


class BigramHash(HashRouter):
    def __init__(self, arch, layer):
        super().__init__(arch, layer)
        self.vocab_size = arch.vocab_size

    def select(self, scores, token_ids):
        before = self.earlier_ids(1) + 1  # 0 at the start of a row
        return super().select(scores, before * self.vocab_size + token_ids)
