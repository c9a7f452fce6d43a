"""How far the best learning rates are from those that `forecast`'s scaling rule gives, at three widths.

    python benchmarks/rates.py [fit's flags]

Each rate is doubled and halved from the rule's, with the other at the rule's, until the best lies inside the
range tried. The best multiple is the lowest point of the parabola through it and its neighbours.
"""

import sys

from lightning.pytorch import Trainer

from moe_lightning import CorpusDataModule, LanguageModelModule
from moe_lightning.config.run_config import RunConfig
from moe_lightning.forecast.ladder.scaling import scaled
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.quiet import hush_libraries
from moe_lightning.study.design.arms import Arm, ArmSize
from moe_lightning.study.design.definition import ArmDefinition
from moe_lightning.training.fitting.setup import RunSetup

FAMILIES = {"moe": [], "dense": ["--model.arch.moe=null"]}
WIDTHS = (24, 48, 96)
TOKENS = 400_000
SEED = 1000
MOST_DOUBLINGS = 3


def final_loss(config: RunConfig, rate: str, doublings: int) -> float:
    config = config.with_optim(**{rate: getattr(config.model.optim, rate) * 2.0**doublings})
    module = LanguageModelModule(config.arch, config.model.balancers, config.model.optim, seed=SEED)
    trainer = Trainer(
        max_steps=config.trainer.max_steps,
        val_check_interval=config.trainer.max_steps,
        check_val_every_n_epoch=None,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, CorpusDataModule(**config.to_dict()["data"]))
    return float(trainer.callback_metrics["val/loss"])


def sweep(config: RunConfig, rate: str, loss_at_rule: float) -> tuple[float, dict[int, float]]:
    """The best multiple of the rule's rate, and the losses by their number of doublings."""
    losses = {-1: final_loss(config, rate, -1), 0: loss_at_rule, 1: final_loss(config, rate, 1)}
    while True:
        best = min(losses, key=lambda doublings: losses[doublings])
        if min(losses) < best < max(losses):
            break
        if abs(best) == MOST_DOUBLINGS:
            return 2.0**best, losses
        further = best + 1 if best > 0 else best - 1
        losses[further] = final_loss(config, rate, further)
    below = losses[best - 1]
    above = losses[best + 1]
    vertex = best + (below - above) / (2 * (below - 2 * losses[best] + above))
    return 2**vertex, losses


def quickstart_arm(name: str, flags: list[str]) -> Arm:
    setup = RunSetup.from_argv(["--config", "quickstart", *sys.argv[1:], *flags])
    arch = setup.open_data()
    tokens_per_step = setup.config.data.batch_size * arch.context_length
    return Arm(ArmDefinition(name), setup.config.with_arch(arch), ArmSize.of(arch), tokens_per_step)


def main() -> None:
    hush_libraries()
    keep_freed_memory()
    for family, flags in FAMILIES.items():
        arm = quickstart_arm(family, flags)
        rates = ["muon_lr", "lr"] if arm.config.model.optim.name == "muon" else ["lr"]
        for width in WIDTHS:
            config = scaled(arm, width, TOKENS).config
            loss_at_rule = final_loss(config, "lr", 0)
            for rate in rates:
                best, losses = sweep(config, rate, loss_at_rule)
                tried = ", ".join(f"{2.0**step:g}×: {loss:.4f}" for step, loss in sorted(losses.items()))
                rule = getattr(config.model.optim, rate)
                print(f"{family} width {width} {rate} {rule}: best at {best:.2f}× ({tried})", flush=True)


if __name__ == "__main__":
    main()
