"""A run's record, and the one check that asks it."""

import json
import shutil
from dataclasses import replace

import pytest

from moe_lightning import UserError
from moe_lightning.config.run_config import RunConfig
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.comparing import why_not_comparable
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.record import (
    Change,
    Identity,
    ModelIdentity,
    Origin,
    RunRecord,
    ScoringIdentity,
    TrainingIdentity,
    differences,
)

CONFIG = RunConfig().with_data(source="/here/a.txt")
RECORD = RunRecord(CONFIG, ModelIdentity("tokens"), TrainingIdentity("text", 8), ScoringIdentity("held", 99))


def with_config(config):
    return replace(RECORD, config=config)


@pytest.mark.parametrize(
    "other, differs_in",
    [
        (with_config(CONFIG.with_arch(replace(CONFIG.arch, rope_theta=5.0))), {Identity.MODEL}),
        (replace(RECORD, model=ModelIdentity("other tokens")), {Identity.MODEL}),
        (with_config(CONFIG.with_optim(lr=0.5)), {Identity.TRAINING}),
        (with_config(CONFIG.with_steps(7)), {Identity.TRAINING}),
        (with_config(CONFIG.with_data(document_mask=True)), {Identity.TRAINING}),
        (replace(RECORD, training=TrainingIdentity("other text", 8)), {Identity.TRAINING}),
        (replace(RECORD, training=TrainingIdentity("text", 16)), {Identity.TRAINING}),
        (replace(RECORD, origin=Origin("init_from", "/runs/first")), {Identity.TRAINING}),
        (replace(RECORD, scoring=ScoringIdentity("other", 99)), {Identity.SCORING}),
        (replace(RECORD, scoring=ScoringIdentity("held", 50)), {Identity.SCORING}),
        (with_config(CONFIG.with_data(source="/there/renamed.txt", batch_size=1)), set()),
        (with_config(CONFIG.with_trainer(log_every_n_steps=1, new_in_lightning=True)), set()),
        (with_config(replace(CONFIG, run_dir="elsewhere").with_model(compile=True)), set()),
    ],
)
def test_each_difference_falls_to_its_identity(other, differs_in):
    assert {identity for identity in Identity if differences(RECORD, other, identity)} == differs_in
    assert bool(RECORD.recipe_differences(other)) == bool(differs_in)
    assert (why_not_comparable(RECORD, other) is None) == (
        other.scoring == RECORD.scoring and other.model == RECORD.model
    )


def test_seeds_are_one_recipe_but_not_one_run():
    other = with_config(CONFIG.with_seed(1))
    assert RECORD.recipe_differences(other) == []
    with pytest.raises(UserError, match="seed_everything was 0 and is now 1"):
        RECORD.continued_as(other, 5, "Restore it")


def test_a_run_that_changed_its_rate_on_the_way_is_not_one_that_always_had_it():
    faster = with_config(CONFIG.with_optim(lr=0.5))
    continued = RECORD.continued_as(faster, 5, "")
    assert continued.training.changes == (Change(5, "model.optim.lr", 0.003, 0.5, True),)
    assert continued.recipe_differences(faster)


def test_without_a_hash_of_the_text_its_settings_count():
    stream = replace(RECORD, training=TrainingIdentity(None, 8))
    other = replace(stream, config=CONFIG.with_data(text_field="body"))
    assert [each.key for each in stream.recipe_differences(other)] == ["data.text_field"]


def test_a_run_records_its_command_and_each_change_with_its_step(fit_small, tmp_path):
    fit_small("run", "--trainer.max_steps=2")
    fit_small("run", "--trainer.max_steps=3", "--model.optim.lr=0.01")
    folder = RunFolder(fit_small("run", "--model.optim.lr=0.01", "--trainer.log_every_n_steps=1"))
    record = folder.read_record()
    assert record.command.startswith("moe-lightning fit ") and record.command.endswith("max_steps=2")
    assert set(record.training.changes) == {
        Change(2, "model.optim.lr", 0.003, 0.01, True),
        Change(2, "trainer.max_steps", 2, 3, True),
        Change(3, "trainer.max_steps", 3, 4, True),
        Change(3, "trainer.log_every_n_steps", 10, 1, False),
    }
    assert record.scoring.val_tokens == folder.read_summary()["val_tokens"]
    assert Checkpoint(folder.path).record.to_dict() == record.to_dict()

    tuned = RunFolder(fit_small("tuned", f"--init_from={folder.path}")).read_record()
    assert (tuned.origin.source, tuned.origin.step) == (str(folder.path), 4)
    assert tuned.origin.record.training == record.training

    later = RunFolder(shutil.copytree(folder.path, tmp_path / "later"))
    later.record.write_text(json.dumps(json.loads(later.record.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        later.read_record()
