"""How far the best learning rates are from those that `forecast`'s scaling rule gives, at three widths.

    python benchmarks/rates.py [fit's flags]

Each rate is doubled and halved from the rule's, with the other at the rule's, until the best lies inside the
range tried. The best multiple is the lowest point of the parabola through it and its neighbours.
"""

import copy
import functools
import math
import sys

from lightning.pytorch import Trainer

from moe_lightning import CorpusDataModule, LanguageModelModule
from moe_lightning.commands.output import hush_libraries
from moe_lightning.commands.settings import read_settings
from moe_lightning.commands.study_arms import resolve_arm
from moe_lightning.config.optim import OptimConfig
from moe_lightning.forecast.scaling import scaled
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.study.arms import Arm
from moe_lightning.study.definition import ArmDefinition

WIDTHS, TOKENS, SEED = (24, 48, 96), 400_000, 1000
FARTHEST = 3  # doublings


def final_loss(recipe: Arm, rate: str, doublings: int) -> float:
    values = copy.deepcopy(recipe.values)
    values["model"]["optim"][rate] *= 2.0**doublings
    optim, steps = OptimConfig.from_dict(values["model"]["optim"]), values["trainer"]["max_steps"]
    module = LanguageModelModule(recipe.arch, values["model"]["balancers"], optim, seed=SEED)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = Trainer(max_steps=steps, val_check_interval=steps, check_val_every_n_epoch=None, **quiet)
    trainer.fit(module, CorpusDataModule(**values["data"]))
    return module.validation["val_loss"]


def sweep(recipe: Arm, rate: str, at_rule: float) -> tuple[float, dict[int, float]]:
    train = functools.partial(final_loss, recipe, rate)
    losses = {-1: train(-1), 0: at_rule, 1: train(1)}
    while (best := min(losses, key=losses.__getitem__)) in (min(losses), max(losses)):
        if abs(best) == FARTHEST:
            return 2.0**best, losses
        further = best + int(math.copysign(1, best))
        losses[further] = train(further)
    below, middle, above = (losses[best + step] for step in (-1, 0, 1))
    return 2 ** (best + (below - above) / (2 * (below - 2 * middle + above))), losses


def main() -> None:
    hush_libraries()
    keep_freed_memory()
    for family, flags in (("moe", []), ("dense", ["--model.arch.moe=null"])):
        settings = read_settings(["--config", "quickstart", *sys.argv[1:], *flags])
        values = settings.values_for(settings.open_data())
        base = resolve_arm(ArmDefinition(family), values, settings.datamodule.batch_size)
        for width in WIDTHS:
            recipe = scaled(base, width, TOKENS)
            at_rule = final_loss(recipe, "lr", 0)
            for rate in ("muon_lr", "lr") if settings.optim.name == "muon" else ("lr",):
                best, losses = sweep(recipe, rate, at_rule)
                tried = ", ".join(f"{2.0**step:g}×: {loss:.4f}" for step, loss in sorted(losses.items()))
                rule = recipe.values["model"]["optim"][rate]
                print(f"{family} width {width} {rate} {rule}: best at {best:.2f}× ({tried})", flush=True)


if __name__ == "__main__":
    main()
