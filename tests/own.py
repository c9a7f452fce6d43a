"""Classes of a user's own, which tests name by `class_path`."""

import warnings

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from moe_lightning import Balancer, LanguageModelModule, Router
from moe_lightning.model.block import Block


class Scaled(LanguageModelModule):
    """Has a setting and a weight of its own, and overrides hooks without calling ours."""

    def __init__(self, factor: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.factor = factor
        self.offset = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, batch_idx):
        self.log("own/factor", self.factor)
        return self.factor * super().training_step(batch, batch_idx) + self.offset.square().sum()

    def setup(self, stage): ...
    def on_train_start(self): ...
    def on_train_batch_start(self, batch, batch_idx): ...
    def on_validation_epoch_end(self): ...


class WithSGD(LanguageModelModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Forgetful(LanguageModelModule):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = 1


class DenseBlock(Block):
    """Cannot even be built around an MoE layer."""

    def __init__(self, arch, layer, seed):
        super().__init__(arch, layer, seed)
        assert arch.moe is None


class PeekingIfDense(Block):
    def feed_forward(self, x, context, previous=None):
        y, routing = super().feed_forward(x, context, previous)
        return (y.flip(1) if routing is None else y), routing


def counting_rows(rows):
    ids = (torch.arange(rows)[:, None] + torch.arange(9)) % 20
    return [{"input_ids": row[:-1], "targets": row[1:]} for row in ids]


class Counting(LightningDataModule):
    """Our batches, with no tokenizer, no bytes and no sources."""

    def __init__(self, rows: int = 12, batch_size: int = 2):
        super().__init__()
        self.rows, self.batch_size = rows, batch_size

    def train_dataloader(self):
        return DataLoader(counting_rows(self.rows), self.batch_size)

    def val_dataloader(self):
        return DataLoader(counting_rows(4), self.batch_size)


class Talkative(Router):
    def __init__(self, arch, layer, width: int = 1):
        super().__init__(arch, layer)
        warnings.warn("my router has something to say", stacklevel=1)


class Mine(Balancer):
    def __init__(self, weight: float = 0.5):
        self.weight = weight


class WarmingUp(Balancer):
    """Has no term for its first steps, and then one that outweighs the language loss."""

    def __init__(self, steps: int = 12):
        self.weight = 1.0
        self.steps_left = steps

    def loss(self, routing, total):
        return None if self.steps_left > 0 else routing.logits.mean() * 0 + 100

    def update(self, totals):
        self.steps_left -= 1


class Deaf(LanguageModelModule):
    def on_load_checkpoint(self, checkpoint): ...
