"""The reader options in a data set's card."""

import pytest

from moe_lightning.errors import UserError


def card(*options):
    lines = [
        "configs:",
        "- config_name: default",
        "  data_files: train.csv",
        *(f"  {each}" for each in options),
    ]
    return "\n".join(["---", *lines, "---", ""])


@pytest.fixture(autouse=True)
def own_datasets_cache(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "datasets"))


def test_a_cards_options_are_honoured_unless_a_setting_overrules_them(write, read, prepare):
    write("set/train.csv", 'id~text\n1~"Go," said Zoë\n2~Stop, he said\n'.encode("latin-1"))
    write("set/README.md", card('sep: "~"', "encoding: latin-1", "quoting: 3"))
    assert read("set") == ['"Go," said Zoë', "Stop, he said"]
    assert read("set", encoding="cp437") == ['"Go," said Zoδ', "Stop, he said"]

    before = prepare("set")["data_sha256"]
    write("set/README.md", card('sep: "~"', "encoding: cp437", "quoting: 3"))
    assert prepare("set")["data_sha256"] != before


@pytest.mark.parametrize("option", ["column_names: [id, text]", "skiprows: 1", "sep: '::'", "header: null"])
def test_an_option_that_cannot_be_honoured_is_refused(option, write, read):
    write("set/train.csv", "id,text\n1,Go on\n")
    write("set/README.md", card(option))
    with pytest.raises(UserError, match=f"the card of .*set sets {option.partition(':')[0]}"):
        read("set")
