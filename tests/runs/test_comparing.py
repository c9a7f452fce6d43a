"""The one rule for what compares, on records alone."""

from dataclasses import replace

import pytest

from moe_lightning.config.run_config import RunConfig
from moe_lightning.runs import comparing
from moe_lightning.runs.contrasts import contrasts, short_labels
from moe_lightning.runs.record import ModelIdentity, RunRecord, ScoringIdentity, TrainingIdentity

CONFIG = RunConfig().with_data(source={"/here/a.txt": 1, "/here/b.txt": 1})
WHOLE = ScoringIdentity("characters", 900, "text", 900)
RECORD = RunRecord(CONFIG, ModelIdentity("characters"), TrainingIdentity("corpus", 8), WHOLE)
SUBWORDS = replace(
    RECORD, model=ModelIdentity("subwords"), scoring=ScoringIdentity("subwords", 300, "text", 300)
)
EMA = {"class_path": "lightning.pytorch.callbacks.EMAWeightAveraging", "init_args": {"decay": 0.9}}


def scoring(record, **changes):
    return replace(record, scoring=replace(record.scoring, **changes))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (SUBWORDS, None),
        (scoring(RECORD, val_sha256="in other rows"), None),
        (scoring(SUBWORDS, text_sha256="another"), comparing.OTHER_TEXT),
        (scoring(SUBWORDS, text_sha256=None, text_tokens=None), comparing.PART_OF_THE_TEXT),
        (scoring(SUBWORDS, val_tokens=128), comparing.PART_OF_THE_TEXT),
        (scoring(RECORD, val_tokens=128), comparing.PART_OF_THE_TEXT),
        (RunRecord(CONFIG), comparing.UNKNOWN_TEXT),
    ],
)
def test_runs_compare_on_the_same_tokens_or_on_all_of_one_text(other, reason):
    assert (
        comparing.why_not_comparable(RECORD, other) == comparing.why_not_comparable(other, RECORD) == reason
    )
    assert comparing.comparable_groups([RECORD, other]) == ([[0], [1]] if reason else [[0, 1]])


def test_the_unit_is_bits_per_byte_only_between_tokenizers():
    summary = {"val_loss": 2.0, "val_bits_per_byte": 1.0}
    assert comparing.loss_in(comparing.unit_of([RECORD, RECORD]), summary) == 2.0
    assert comparing.loss_in(comparing.unit_of([RECORD, SUBWORDS]), summary) == 1.0


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        (CONFIG.with_data(stream=True), "data.stream (True against False)"),
        (CONFIG.with_data(source={"/here/a.txt": 3, "/here/b.txt": 1}), "(3 × a.txt + 1 × b.txt against 1 ×"),
        (CONFIG.with_data(document_mask=True), "data.document_mask (True against null)"),
        (CONFIG.with_trainer(callbacks=[EMA]), "EMAWeightAveraging] against [])"),
    ],
)
def test_runs_that_differ_in_more_than_their_seeds_are_not_averaged(config, phrase):
    other = replace(RECORD, config=config)
    next_seed = replace(RECORD, config=CONFIG.with_seed(1))
    assert comparing.seed_groups([RECORD, other, next_seed]) == [[0, 2], [1]]
    (said,) = contrasts(other, RECORD)
    assert phrase in said
    assert len(set(short_labels([RECORD, other]))) == 2


def test_a_callback_that_only_watches_makes_no_other_recipe():
    monitor = {"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}
    assert not RECORD.recipe_differences(replace(RECORD, config=CONFIG.with_trainer(callbacks=[monitor])))
