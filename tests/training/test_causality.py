"""The check that a class of the user's own sees no later token."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Trainer

from moe_lightning import (
    Architecture,
    Attention,
    Block,
    Head,
    LanguageModelModule,
    MoEConfig,
    PartsConfig,
    Router,
    UserError,
)
from moe_lightning.cli import run
from moe_lightning.errors import SetupWarning
from moe_lightning.model.architecture import RouterConfig
from moe_lightning.training.causality import check_causality
from tests import own
from tests.readers import summary, weights


class NextToken(Router):
    def logits(self, x, token_ids):
        return super().logits(x.roll(-1, 0), token_ids)


class ExpertChoice(Router):
    def select(self, scores, token_ids):
        return super().select(scores.argsort(0).argsort(0).float(), token_ids)


class KeepsItsBest(Router):
    def select(self, scores, token_ids):
        chosen = super().select(scores, token_ids)
        worst_kept = scores.topk(min(500, len(scores)), dim=0).values[-1]
        return chosen.masked_fill(scores.gather(-1, chosen) < worst_kept[chosen], -1)


class InTrainingOnly(Router):
    def scores(self, logits):
        return super().scores(logits - logits.mean(0) if self.training else logits)


class AfterWarmUp(NextToken):
    def logits(self, x, token_ids):
        return (NextToken if self.training_step > 5 else Router).logits(self, x, token_ids)


class BehindAZero(Router):
    def __init__(self, arch, layer):
        super().__init__(arch, layer)
        self.gate = torch.nn.Parameter(torch.zeros(1))

    def weigh(self, scores, experts):
        return super().weigh(scores, experts) + self.gate * scores.mean(0)[experts]


class Sampling(Router):
    """Causal, though it draws noise and keeps state."""

    def __init__(self, arch, layer):
        super().__init__(arch, layer)
        self.register_buffer("centre", torch.zeros(arch.moe.num_experts))

    def select(self, scores, token_ids):
        chosen = super().select(scores - self.centre + torch.rand_like(scores), token_ids)
        self.centre += scores.mean(0)
        return chosen.masked_fill(torch.rand(chosen.shape) < 0.3, -1)


class TooMany(Router):
    def select(self, scores, token_ids):
        return scores.topk(4).indices


class OneBased(Router):
    def select(self, scores, token_ids):
        return super().select(scores, token_ids) + 1


class OneWeight(Router):
    def weigh(self, scores, experts):
        return scores.amax(-1, keepdim=True)


class GuessesTheRows(Router):
    """Routes by the token before. With a cache it sees only one token, and takes it for a row's first."""

    def select(self, scores, token_ids):
        before = token_ids.roll(1)
        before[::16] = 0
        return torch.stack([before % 4, (before + 1) % 4], dim=-1)


class MeanOverRows(Router):
    def logits(self, x, token_ids):
        by_position = x.view(-1, min(16, len(x)), x.shape[-1])
        return super().logits((by_position - by_position.mean(0)).flatten(0, 1), token_ids)


class ByPlaceInTheBatch(Router):
    def select(self, scores, token_ids):
        first = torch.arange(len(scores)) % 5 % 3
        return torch.stack([first, first + 1], dim=-1)


def arch_with(cls, **moe):
    moe = MoEConfig(4, router=RouterConfig(f"{__name__}.{cls.__name__}", noise=0.1), **moe)
    sites = ["attention", "ffn_hidden", "expert_output"]
    return Architecture(20, 16, 2, 2, 16, 32, 0.1, moe, dropout_sites=sites, zero_init_outputs=True)


@pytest.mark.parametrize(
    "cls, evidence",
    [
        (NextToken, "sees later tokens, .* from position 3 on moved the .* of layer 0 at position 2"),
        (ExpertChoice, "moved the experts of layer 0"),
        (KeepsItsBest, "in a batch of 8,192 tokens"),
        (InTrainingOnly, "in training mode at step 0"),
        (AfterWarmUp, "in training mode at step 10"),
        (BehindAZero, "moved the routing weights of layer 0"),
        (GuessesTheRows, "something else with a cache.* moved the experts of layer 0 at position"),
        (MeanOverRows, "depends on the other rows: replacing those moved"),
        (ByPlaceInTheBatch, "depends on the other rows: running it alone moved"),
        (TooMany, r"select returned .* \[64, 4\]"),
        (OneBased, "from -1 to 3"),
        (OneWeight, r"OneWeight.weigh returned \[64, 1\]"),
    ],
)
def test_a_faulty_router_is_refused_with_the_evidence(cls, evidence):
    with pytest.raises(UserError, match=evidence):
        check_causality(arch_with(cls), 10)


def test_noise_state_dropout_and_capacity_are_no_leak_and_no_random_state_moves():
    before = torch.get_rng_state()
    with pytest.warns(SetupWarning, match="random numbers in evaluation"):
        check_causality(arch_with(Sampling, capacity_factor=1.0), 10)
    assert torch.equal(torch.get_rng_state(), before)


class Unmasked(Attention):
    def forward(self, x, context):
        return super().forward(x + x.mean(1, keepdim=True), context)


class Shifted(Attention):
    """Mixes in the token before, which a cache does not bring."""

    def forward(self, x, context):
        return super().forward(x + self.earlier(x, context), context)

    def earlier(self, x, context):
        return torch.nn.functional.pad(x, (0, 0, 1, -1))


class ShiftedWithCache(Shifted):
    def earlier(self, x, context):
        so_far = x if context.cache is None else context.cache.remember(("x", self.layer), x)
        return super().earlier(so_far, context)[:, -x.shape[1] :]


class Centred(Head):
    def forward(self, hidden, embedding):
        return super().forward(hidden - hidden.mean(-2, keepdim=True), embedding)


class Silent(Block):
    def forward(self, *args):
        return super().forward(*args)[0], None


@pytest.mark.parametrize(
    "part, cls, evidence",
    [
        ("attention", Unmasked, "Unmasked sees later tokens"),
        ("attention", Shifted, "Shifted computes something else with a cache"),
        ("attention", ShiftedWithCache, None),
        ("head", Centred, "moved the logits"),
        ("block", Silent, "gave 0 routings for 2 MoE layers"),
    ],
)
def test_the_other_parts_are_checked_too(part, cls, evidence):
    parts = PartsConfig(**{part: f"{__name__}.{cls.__name__}"})
    with pytest.raises(UserError, match=evidence) if evidence else nullcontext():
        check_causality(Architecture(20, 16, 2, 2, 16, 32, zero_init_outputs=True, parts=parts), 10)


def test_a_router_that_was_put_into_the_model_by_hand_is_checked():
    arch = Architecture(20, 16, 2, 2, 16, 32)
    model = LanguageModelModule(arch).model
    model.blocks[1].ffn.router = NextToken(arch, 1)
    with pytest.raises(UserError, match="the model sees later tokens"):
        check_causality(arch, 10, model)


class Backwards(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x, *args):
        return self.attention(x.flip(1), *args).flip(1)


def test_ones_own_trainer_is_stopped_too_also_for_another_part_of_the_model():
    dense = LanguageModelModule(replace(arch_with(Sampling), moe=None))
    dense.model.blocks[1].attention = Backwards(dense.model.blocks[1].attention)
    for module, evidence in ((LanguageModelModule(arch_with(NextToken)), "layer 0"), (dense, "the logits")):
        trainer = Trainer(max_steps=2, accelerator="cpu", logger=False, enable_checkpointing=False)
        with pytest.raises(UserError, match=f"sees later tokens.*{evidence}"):
            trainer.fit(module, own.Counting())
        assert trainer.global_step == 0
    assert not dense.model.blocks[0].ffn.w_out.any()


def test_the_check_changes_no_trained_weight(fit_small):
    router = f"--model.arch.moe.router.class_path={__name__}.Sampling"
    checked = fit_small("checked", router)
    with pytest.warns(SetupWarning, match="check_causality was off"):
        unchecked = fit_small("unchecked", router, "--model.check_causality=false")
    torch.testing.assert_close(weights(checked), weights(unchecked), rtol=0, atol=0)
    assert not summary(checked)["causality_unchecked"]


@pytest.mark.filterwarnings("ignore::moe_lightning.errors.SetupWarning")
def test_once_it_is_overridden_every_report_says_so(fit_small, capsys):
    flags = f"--model.arch.moe.router.class_path={__name__}.NextToken", "--model.arch.zero_init_outputs=true"
    with pytest.raises(UserError, match="check_causality=false"):
        fit_small("run", *flags)
    for _ in ("trains", "has finished"):
        folder = fit_small("run", *flags, "--model.check_causality=false")
        assert "its loss is void" in capsys.readouterr().out
    assert summary(folder)["causality_unchecked"]
    for verb, *more in (["validate"], ["analyze", "--knockout_tokens=0"]):
        run([verb, str(folder), f"--allow={__name__}", *more])
        assert "its loss is void" in capsys.readouterr().out
    assert "causality_unchecked" in json.loads((folder / "analysis.json").read_text())["findings"]
