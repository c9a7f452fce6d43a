"""A character model on a text with letters that it never saw."""

import json

import pytest
import torch

from moe_lightning import Architecture, CausalLM, UserError, cli, save
from moe_lightning.data.tokenize.tokenizers import CharTokenizer

TOKENIZER = CharTokenizer(" .aeilmopst")


@pytest.fixture
def model():
    arch = Architecture(TOKENIZER.vocab_size, 16, 1, 2, 64, init_std=0.3)
    model = CausalLM(arch, seed=0).eval()
    save(model, TOKENIZER, "run")
    return model


def expected_loss(model):
    """Of "a Pét? sat", read as "a pet  sat" and scored on the letters that the model knows."""
    ids = torch.tensor([*TOKENIZER.encode("a pet  sat"), TOKENIZER.eot_id])
    losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    return losses[[0, 3, 5, 6, 7, 8, 9]].mean().item()


@pytest.mark.parametrize("verb", [["validate"], ["analyze", "--knockout_tokens=0"]])
def test_they_are_counted_and_not_scored(verb, model, write, capsys, caplog):
    caplog.set_level("INFO")
    cli.run([*verb, "run", f"--data.source={write('new.txt', 'a Pét? sat')}", "--json"])
    output = capsys.readouterr()
    figures = json.loads(output.out)
    assert figures["val_loss"] == pytest.approx(expected_loss(model), abs=1e-5)
    assert "no token for 3 of the characters" in output.err + caplog.text
    if verb == ["validate"]:
        assert (figures["unknown_characters"], figures["val_tokens"]) == (3, 7)


def test_a_text_that_is_mostly_unknown_is_refused(model, write):
    with pytest.raises(UserError, match="no token for 80% of the characters"):
        cli.run(["validate", "run", f"--data.source={write('new.txt', 'это слово!')}"])


def test_they_may_be_in_a_val_source_but_not_in_the_training_text(write, module):
    write("known.txt", "it is a small lamp. " * 9)
    write("new.txt", "a Pét? sat")
    data = module("known.txt", given=TOKENIZER, val_source="new.txt")
    assert data.validation_windows().unknown_characters == 3
    with pytest.raises(UserError, match=r"new\.txt: the tokenizer has no token for 'P'"):
        module("new.txt", 4, given=TOKENIZER, val_source="known.txt")
