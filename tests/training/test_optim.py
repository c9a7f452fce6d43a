"""Which parameter gets which rule, and AdamW under a loss scale."""

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from moe_lightning import Architecture, CausalLM, MoEConfig
from moe_lightning.config.optim import OptimConfig
from moe_lightning.training.lightning import compat
from moe_lightning.training.optim.building import build_optimizer


def rules(model, **settings):
    """By name: whether Muon trains it, and whether it decays."""
    groups = build_optimizer(model, OptimConfig(muon_weight_decay=0.1, **settings)).param_groups
    found = {p: (bool(g.get("muon")), g["weight_decay"] > 0) for g in groups for p in g["params"]}
    return {name: found[parameter] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("decay_all", [False, True])
@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("d_expert", [1, 8])
def test_the_built_in_parameters_keep_their_rules(name, decay_all, d_expert):
    moe = MoEConfig(4, 2, shared_experts=1, d_expert=d_expert, dense_layers=1)
    biases = dict.fromkeys(["qkv_bias", "attention_output_bias", "ffn_bias", "head_bias"], True)
    model = CausalLM(Architecture(9, 8, 2, 2, moe=moe, qk_norm="head", positions="learned", **biases))
    model.moe_layers()[0].router.output = nn.Linear(8, 8)
    for key, rule in rules(model, name=name, decay_all=decay_all).items():
        matrix = key.endswith((".qkv.weight", "attention.output.weight", ".w_in", ".w_out"))
        assert rule == (matrix and name == "muon", matrix or decay_all or key == "head.weight"), key


def test_a_new_parameter_gets_the_rule_of_its_role():
    model = CausalLM(Architecture(9, 8, 1, 2))
    block = model.blocks[0]
    block.gate, block.values, block.mix = nn.Linear(8, 8), nn.Embedding(9, 8), nn.Conv1d(8, 8, 3)
    block.attention.bare, block.w_in = nn.Parameter(torch.ones(8, 4)), nn.Parameter(torch.ones(2, 1, 1))
    model.value_head = nn.Linear(8, 2)
    expected = {
        "blocks.0.gate.weight": (True, True),
        "blocks.0.attention.bare": (True, True),
        "blocks.0.gate.bias": (False, False),
        "blocks.0.values.weight": (False, False),
        "blocks.0.w_in": (False, False),
        "blocks.0.mix.weight": (False, True),
        "value_head.weight": (False, True),
    }
    found = rules(model, name="muon")
    assert {name: found[name] for name in expected} == expected


def test_adamw_is_torchs_and_its_gradients_are_unscaled_before_clipping(tmp_path):
    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return 3 * self.weight.sum()

        def configure_optimizers(self):
            optimizer = build_optimizer(self, OptimConfig(name="adamw"))
            compat.unscale_before_clipping(optimizer)
            return optimizer

        def configure_gradient_clipping(self, *args, **kwargs):
            self.seen = self.weight.grad.item()

    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    trainer = Trainer(
        accelerator="cpu", plugins=precision, max_steps=1, barebones=True, default_root_dir=tmp_path
    )
    trainer.fit(module := Module(), [torch.zeros(1)])
    (optimizer,) = trainer.optimizers
    assert type(optimizer) is torch.optim.AdamW and module.seen == 3
    state = optimizer.state[module.weight]
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq"} and state["exp_avg"].item() == pytest.approx(0.3)
