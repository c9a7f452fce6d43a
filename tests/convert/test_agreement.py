"""A conversion that would change the model is refused."""

from dataclasses import field, make_dataclass, replace

import pytest
import torch

from moe_lightning import Architecture, MoEConfig, UserError, save
from moe_lightning.cli import run
from moe_lightning.convert.exporting import to_transformers
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer
from moe_lightning.model.attention import Attention


def with_window(cls):
    return make_dataclass("Extended", [("window", int, field(default=40))], bases=(cls,), frozen=True)


def test_a_field_that_export_does_not_know_is_refused(ours):
    model = ours()
    for arch, name in (
        (with_window(Architecture)(), r"model\.arch\.window"),
        (replace(model.arch, moe=with_window(MoEConfig)()), r"model\.arch\.moe\.window"),
    ):
        model.arch = arch
        with pytest.raises(UserError, match=name):
            to_transformers(model)


def test_a_difference_far_into_the_context_fails_the_command(ours, theirs, tmp_path, monkeypatch):
    stock = Attention.attend
    theirs("llama").save_pretrained(tmp_path / "llama")

    def attend(self, x, context):
        window = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-40)
        return stock(self, x, context._replace(visibility=window))

    monkeypatch.setattr(Attention, "attend", attend)
    save(ours(), ByteTokenizer(), tmp_path / "run")
    for verb, source, *flags in (["export", "run"], ["import", "llama", "--tokenizer=byte"]):
        with pytest.raises(UserError, match="differ by up to"):
            run([verb, str(tmp_path / source), str(tmp_path / "new"), *flags])
        assert not (tmp_path / "new").exists()
