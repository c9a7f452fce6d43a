from itertools import islice

import pytest
import torch
import torch.nn.functional as F

from moe_lightning import Architecture, CausalLM, UserError
from moe_lightning.training.monitor.evaluation import evaluate
from tests.readers import curve

DOCUMENTS = [letter * (1 + n * 5 % 11) for n, letter in enumerate("abcdefghij" * 20)]
SETTINGS = {"tokenizer": "byte", "document_mask": True, "batch_size": 4, "val_tokens": 50}


def documents_in(batch):
    for ids, numbers in zip(batch["input_ids"], batch["document_ids"], strict=True):
        yield from ids.split(numbers.bincount().tolist())


@pytest.mark.parametrize("stream", [False, True])
def test_document_ids_change_after_each_end_of_text_and_nowhere_else(stream, write, module):
    data = module(write("a.jsonl", DOCUMENTS), stream=stream, **SETTINGS)
    for batch in [*islice(data.train_dataloader(), 5), *data.val_dataloader()]:
        assert torch.equal(batch["document_ids"].diff() == 1, batch["input_ids"][:, :-1] == 256)
        assert batch["document_ids"].max() > 0


def test_pieces_of_long_documents_that_meet_in_one_loader_do_not_see_each_other(write, module, as_process):
    write("a.jsonl", [letter * 50_000 for letter in "abcd"])
    data = module("a.jsonl", context=20_000, stream=True, val_source=write("v.txt", "valid"), **SETTINGS)
    batch = next(iter(as_process(data, 0, 2).train_dataloader()))
    assert any(len(set(row.tolist())) == 2 and 256 not in row for row in batch["input_ids"])
    assert all(len(set(document.tolist()) - {256}) == 1 for document in documents_in(batch))


def test_validation_scores_each_document_as_if_it_were_alone(write, module):
    data = module(write("a.jsonl", DOCUMENTS), **SETTINGS)
    model = CausalLM(Architecture(257, 16, 1, 2, 16, init="torch"), seed=0).eval()
    (batch,) = data.val_dataloader()
    logits = torch.cat([model(document[None]).logits[0] for document in documents_in(batch)])
    expected = F.cross_entropy(logits, batch["targets"].flatten()).item()
    assert evaluate(model, [batch], ["a"])["val_loss"] == pytest.approx(expected, rel=1e-6)


def test_training_uses_the_mask(write, fit_small):
    flags = [f"--data.source={write('a.jsonl', DOCUMENTS)}", "--trainer.max_steps=1"]
    plain, masked = (fit_small(name, *flags, f"--data.document_mask={name}") for name in ("false", "true"))
    assert curve(plain, "train/loss") != curve(masked, "train/loss")


def test_a_mask_without_an_end_of_text_token_is_refused(write, module):
    with pytest.raises(UserError, match=r"Set data\.separator to null"):
        module(write("a.jsonl", DOCUMENTS), separator="\n", **SETTINGS)
