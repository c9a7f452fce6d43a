"""The examples and the lookup table in two processes, against one process at the same global batch."""

import pytest
import torch

from moe_lightning import Architecture, Experts, MoEConfig, UserError
from moe_lightning.balancers import ZLoss
from moe_lightning.cli import run
from moe_lightning.parallel.experts import check_spreadable
from moe_lightning.training.lightning.strategies import expert_group_size
from tests.model.test_parts import AllAtOnce, Gained
from tests.processes import Job
from tests.readers import curve, summary, weights
from tests.test_examples import flags_of

COMMON = [
    "--trainer.max_steps=5",
    "--checkpoint.keep_every_n_steps=3",
    "--trainer.accumulate_grad_batches=2",
    "--trainer.gradient_clip_val=0.3",
    "--trainer.log_every_n_steps=1",
    "--model.arch.init=torch",
    "--model.balancers.load=null",
    "--model.balancers.bias=SignBias",
    "--model.optim.eps=1e-4",  # Adam would blow up the rounding noise in a row that few tokens read
]
EXAMPLES = {
    "latent": ["hash_first_layer.yaml", "soft_cap.py", "latent_experts.py", "value_embeddings.py"],
    "pool": ["bigram_hash.py", "expert_pool.py"],
}
SETTINGS = {
    "latent": ["--model.arch.moe.by_layer.1.num_experts=6", "--model.arch.lookup.rows=101"],
    "pool": ["--model.activation_checkpointing=true", "--model.optim.name=muon", "--model.arch.n_layers=3"],
}


@pytest.fixture(scope="module")
def train(small_flags, tmp_path_factory):
    root, done = tmp_path_factory.mktemp("runs"), {}

    def train(recipe, strategy="auto", *more):
        key = recipe, strategy, *more
        if key not in done:
            processes = 1 if strategy == "auto" else 2
            examples = [flag for name in EXAMPLES[recipe] for flag in flags_of(name)]
            flags = [*small_flags, *COMMON, *examples, *SETTINGS[recipe], *more]
            flags += [f"--trainer.strategy={strategy}", f"--data.batch_size={8 // processes}"]
            done[key] = Job(root / str(len(done)), flags, processes).finish()
        return done[key]

    return train


@pytest.mark.slow
@pytest.mark.parametrize("recipe", EXAMPLES)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "expert_parallel"])
def test_two_processes_follow_one(train, strategy, recipe):
    ours, alone = train(recipe, strategy), train(recipe)
    torch.testing.assert_close(weights(ours), weights(alone), rtol=0, atol=2e-5)
    norms = [[norm for _, norm in curve(folder, "optim/grad_norm")] for folder in (ours, alone)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and max(norms[0]) > 0.3
    for name in ("val_loss", "total_parameters", "active_parameters", "flops_per_token"):
        assert summary(ours)[name] == pytest.approx(summary(alone)[name], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_processes_with_a_table_continue_exactly(train, strategy):
    whole = train("latent", strategy)
    earlier = whole / "checkpoints/step-00000003.ckpt"
    continued = train("latent", strategy, f"--ckpt_path={earlier}")
    torch.testing.assert_close(weights(continued), weights(whole), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", EXAMPLES)
def test_sharding_in_mixed_precision_stays_near_one_process(train, recipe):
    ours = train(recipe, "fsdp2", "--trainer.precision=bf16-mixed")
    assert summary(ours)["val_loss"] == pytest.approx(summary(train(recipe))["val_loss"], abs=0.02)


class Drifting(ZLoss):
    """Its state follows the tokens of its own process."""

    seen = 0.0

    def loss(self, routing, total):
        self.seen += routing.logits.detach().std().item()
        return self.seen * super().loss(routing, total)


@pytest.mark.slow
def test_a_balancer_whose_state_differs_between_processes_continues_exactly_or_not_at_all(train, tmp_path):
    drifting = f"--model.balancers.drift={__name__}.Drifting"
    whole = train("latent", "ddp", drifting)
    earlier = f"--ckpt_path={whole}/checkpoints/step-00000003.ckpt"
    torch.testing.assert_close(
        weights(train("latent", "ddp", drifting, earlier)), weights(whole), rtol=0, atol=0
    )
    alone = ["--trainer.strategy=auto", "--trainer.devices=1", "--data.batch_size=8"]
    with pytest.raises(UserError, match="differed between the 2 processes"):
        run(["fit", f"--config={whole}", *alone, earlier, f"--run_dir={tmp_path / 'alone'}"])


class Squashed(Experts):
    def forward(self, *args):
        return super().forward(*args).tanh()


def test_expert_parallelism_refuses_by_name_what_it_cannot_share_out():
    arch = Architecture(d_model=8, moe=MoEConfig(4, by_layer={1: {"num_experts": 5}}))
    with pytest.raises(UserError, match=r"by_layer\.1\.num_experts=5"):
        expert_group_size("expert_parallel", arch, 2, None)
    check_spreadable(AllAtOnce(arch, 8, 4))
    with pytest.raises(UserError, match=r"Gained, since it has further weights \(gain, common\.weight\)"):
        check_spreadable(Gained(arch, 8, 4))
    with pytest.raises(UserError, match="Squashed, since its result is not a weighted sum"):
        check_spreadable(Squashed(arch, 8, 4))
