"""The parts of a checkpoint that have formats of their own. tests/release has whole runs and studies."""

import json
from pathlib import Path

import pytest

from moe_lightning import UserError
from moe_lightning.data.tokenize.tokenizers import tokenizer_from_dict
from moe_lightning.runs import migrate
from moe_lightning.runs.command_line import read_config

FORMATS = Path(__file__).parent / "formats"


def test_tokenizers_of_version_1_give_their_ids():
    stored = json.loads((FORMATS / "tokenizers_v1.json").read_bytes())
    char, byte, subword = (tokenizer_from_dict(migrate.tokenizer(each)) for each in stored)
    assert (char.encode("bé"), char.eot_id) == ([1, 2], 3)
    assert (byte.encode("é"), byte.eot_id) == ([195, 169], None)
    assert (subword.encode("abb"), subword.eot_id) == ([2, 1], 3)


def test_a_config_may_name_the_reading_rules_of_today_but_not_the_old_ones(tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text("data: {reading_rules: 2, batch_size: 3}")
    assert read_config(config) == {"data": {"batch_size": 3}}
    config.write_text("data: {reading_rules: 1}")
    with pytest.raises(UserError, match="reading_rules"):
        read_config(config)
