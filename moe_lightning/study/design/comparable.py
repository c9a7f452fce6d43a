"""Asks of a study's arms, before they train, whether their losses will compare."""

import math
from collections.abc import Callable, Mapping

from moe_lightning.errors import UserError, require
from moe_lightning.runs.comparing import PART_OF_THE_TEXT, why_not_comparable
from moe_lightning.runs.record import RunRecord
from moe_lightning.study.design.arms import Arm
from moe_lightning.study.design.held_out import cure_for

RecordOf = Callable[[Arm], RunRecord]  # gives the record that an arm's runs will have


def score_the_same_tokens(arms: Mapping[str, Arm], record_of: RecordOf) -> bool:
    records = [record_of(variant) for variant in variants_of(arms).values()]
    return len({(each.model.tokenizer_sha256, each.scoring.val_sha256) for each in records}) == 1


def check_losses_compare(arms: Mapping[str, Arm], record_of: RecordOf, keeps_old_defaults: bool) -> None:
    """Ask before training what will be asked of the finished runs."""
    for arm in arms.values():
        for trial in arm.trials:
            require(
                record_of(trial.arm).model == record_of(arm).model,
                f"{trial.name} of arm {arm.name}: its init_from brings another tokenizer",
            )
    (first_name, first), *others = variants_of(arms).items()
    for name, variant in others:
        reason = why_not_comparable(record_of(first), record_of(variant))
        if reason is None and not stop_at_one_place([first, variant], record_of):
            reason = PART_OF_THE_TEXT
        if reason is not None:
            cure = "Start anew in another --run_dir" if keeps_old_defaults else cure_for(reason)
            raise UserError(
                f"the losses of {first_name} and {name} would not compare, because {reason}. {cure}"
            )


def stop_at_one_place(arms: list[Arm], record_of: RecordOf) -> bool:
    """False if `limit_val_batches` stops them at other places of the validation text."""
    limits = [arm.config.trainer.limit_val_batches for arm in arms]
    if all(limit is None or (isinstance(limit, float) and limit == 1) for limit in limits):
        return True
    stops = set()
    for arm, limit in zip(arms, limits, strict=True):
        tokens_per_batch = arm.tokens_per_step // arm.config.trainer.accumulate_grad_batches
        stops.add((record_of(arm).scoring.val_sha256, tokens_per_batch * (limit or math.inf)))
    return len(stops) == 1


def variants_of(arms: Mapping[str, Arm]) -> dict[str, Arm]:
    """Every arm and trial, by what a message calls it."""
    variants = {}
    for arm in arms.values():
        variants[f"arm {arm.name}"] = arm
        variants |= {f"{trial.name} of arm {arm.name}": trial.arm for trial in arm.trials}
    return variants
