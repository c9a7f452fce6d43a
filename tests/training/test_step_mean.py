"""The loss is the mean over a step's scored tokens. tests/parallel has it for several processes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer

from moe_lightning import Architecture, LanguageModelModule
from moe_lightning.config.optim import OptimConfig

ARCH = Architecture(vocab_size=20, d_model=8, n_layers=1, n_heads=1, context_length=8, d_ff=8)
pytestmark = pytest.mark.filterwarnings("ignore")


def windows(*scored):
    ids = torch.randint(20, (len(scored), 9), generator=torch.Generator().manual_seed(0))
    return ids[:, :-1], ids[:, 1:].masked_fill(torch.arange(8) >= torch.tensor(scored)[:, None], -100)


def fit(module, inputs, targets, rows, accumulation):
    batches = [
        {"input_ids": x, "targets": y} for x, y in zip(inputs.split(rows), targets.split(rows), strict=True)
    ]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    steps = len(batches) // accumulation
    trainer = Trainer(accelerator="cpu", max_steps=steps, accumulate_grad_batches=accumulation, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    return module


class WithPenalty(LanguageModelModule):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.model.head.weight.square().sum()

    def on_before_optimizer_step(self, optimizer):
        self.gradients = [p.grad.clone() for p in self.parameters()]


@pytest.mark.parametrize("accumulation", [1, 2, 4])
def test_the_gradient_and_the_logged_loss_are_those_of_the_steps_scored_tokens(accumulation):
    inputs, targets = windows(0, 1, 8, 3)
    module = WithPenalty(ARCH, balancers=None, seed=0)
    model = copy.deepcopy(module.model)
    loss = F.cross_entropy(model(inputs).logits[targets >= 0], targets[targets >= 0])
    expected = torch.autograd.grad(loss + model.head.weight.square().sum(), list(model.parameters()))
    fit(module, inputs, targets, 4 // accumulation, accumulation)
    torch.testing.assert_close(module.gradients, list(expected))
    assert module.step_state.report.scalars["train/loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_that_scores_nothing_moves_no_weight_and_logs_no_loss(optimizer):
    inputs, targets = windows(5, 2, 0, 0)
    optim = OptimConfig(name=optimizer, schedule="constant", warmup_fraction=0.0)
    one, two = (
        fit(LanguageModelModule(ARCH, optim=optim, seed=0), inputs[:rows], targets[:rows], 1, 2)
        for rows in (2, 4)
    )
    torch.testing.assert_close(two.state_dict(), one.state_dict(), rtol=0, atol=0)
    assert two.step_state.report.step == 1
