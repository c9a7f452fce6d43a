"""What trained is what loads: a checkpoint keeps the model's outputs, and every route checks them."""

import json
import shlex

import pytest
import torch
from lightning.pytorch import Trainer

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, UserError, load, save
from moe_lightning.cli import run
from moe_lightning.model import moe
from moe_lightning.model.part_settings import PartsConfig
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.checkpoint.outputs import how_outputs_differ, record_outputs
from moe_lightning.runs.loading import check_allowed
from tests.readers import summary

TRAINED = ["--trainer.max_steps=20", "--model.optim.lr=0.03"]


def cap_logits(model, cap=2.0):
    model.head.register_forward_hook(lambda head, inputs, logits: cap * torch.tanh(logits / cap))


@pytest.fixture(scope="module")
def stock(small_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock") / "run"
    run(["fit", *small_flags, *TRAINED, f"--run_dir={folder}"])
    return folder


@pytest.fixture
def edited(monkeypatch):
    """An edit to the package, which changes no weight and no setting."""
    forward = moe.MoELayer.forward

    def doubled(*args, **kwargs):
        y, routing = forward(*args, **kwargs)
        return 2 * y, routing

    monkeypatch.setattr(moe.MoELayer, "forward", doubled)


@pytest.mark.parametrize("name", ["Capped", "OnePool", "WithTable"])
def test_a_subclass_that_changes_the_model_is_refused_or_rebuilt(name, fit_small, capsys, tmp_path):
    class_path = f"tests.changing.{name}"
    folder = fit_small("run", *TRAINED, f"--model={class_path}")
    for argv in (["validate"], ["generate"], ["analyze"], ["export", str(tmp_path / "out")]):
        with pytest.raises(UserError, match=class_path):
            run([argv[0], str(folder), *argv[1:]])
    with pytest.raises(UserError, match=class_path):
        LanguageModelModule.load_from_checkpoint(folder)
    capsys.readouterr()
    run(["validate", str(folder), "--allow", class_path, "--json"])
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(summary(folder)["val_loss"])


def test_the_commands_that_fit_prints_open_a_subclass_s_model(fit_small, capsys):
    fit_small("run", "--model=tests.changing.OnePool")
    printed = capsys.readouterr().out
    assert "active, unless your module changes the model" in printed
    (line,) = [line for line in printed.splitlines() if " generate " in line]
    run(["generate", *shlex.split(line.partition(" generate ")[2]), "--max_new_tokens=2"])


def test_all_classes_that_need_allowing_are_named_at_once():
    arch = Architecture(parts=PartsConfig(embedding="a.B", attention="c.D", head="e.F"))
    with pytest.raises(UserError, match=r"pass --allow 'a\.B' --allow 'e\.F' "):
        check_allowed(arch, ["c"])


def test_in_16_bits_a_small_change_is_refused_and_a_hook_that_watches_is_not(stock):
    plain, _ = load(stock)

    def difference_after(change):
        model = load(stock)[0].bfloat16()
        change(model)
        outputs = record_outputs(model)
        assert how_outputs_differ(outputs, model) is None
        return how_outputs_differ(outputs, plain)

    def patch_head(model):
        forward = model.head.forward
        model.head.forward = lambda *arguments: 0.99 * forward(*arguments)

    assert "lacks a hook" in difference_after(lambda model: cap_logits(model, 30.0))
    assert "lacks a hook" in difference_after(patch_head)
    assert difference_after(lambda model: model.head.register_forward_hook(lambda *_: None)) is None


def test_in_16_bits_an_allowed_subclass_builds_the_model(fit_small):
    folder = fit_small("run", "--model=tests.changing.Rescaled", "--trainer.precision=bf16-true")
    model, _ = load(folder, allow=["tests.changing"])
    assert model.routers()[0].moe.router.scale == 1.01


def test_an_edit_to_the_package_is_refused_on_every_route(stock, edited, small_corpus):
    with pytest.raises(UserError, match="an edit to the package"):
        load(stock)
    with pytest.raises(UserError, match="an edit to the package"):
        LanguageModelModule.load_from_checkpoint(stock)
    module = LanguageModelModule.load_from_checkpoint(stock, allow=["other-outputs"])
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    with pytest.raises(UserError, match="strict_loading"):
        trainer.validate(module, CorpusDataModule(small_corpus), ckpt_path=stock / "checkpoints/last.ckpt")


def test_an_edited_model_continues_only_if_that_is_allowed(stock, edited, tmp_path):
    again = [
        "fit",
        f"--config={stock}",
        f"--ckpt_path={stock}/checkpoints/last.ckpt",
        "--trainer.max_steps=21",
    ]
    with pytest.raises(UserError, match="--allow other-outputs"):
        run([*again, f"--run_dir={tmp_path / 'refused'}"])
    run([*again, f"--run_dir={tmp_path / 'allowed'}", "--allow=other-outputs"])
    assert summary(tmp_path / "allowed")["steps"] == 21


def test_a_hook_on_a_saved_model_is_missed(stock, tmp_path):
    model, tokenizer = load(stock)
    cap_logits(model, 30.0)  # Gemma 2's cap, which moves these logits by a few thousandths
    save(model, tokenizer, tmp_path / "capped")
    with pytest.raises(UserError, match="a hook"):
        load(tmp_path / "capped")


def test_another_precision_and_a_tipped_choice_are_the_same_model(stock):
    outputs = Checkpoint(stock).outputs
    model, _ = load(stock, backend="reference")
    assert how_outputs_differ(outputs, model.double()) is None
    assert how_outputs_differ(outputs, model.bfloat16()) is None
    assert how_outputs_differ(record_outputs(model), load(stock)[0]) is None

    model, _ = load(stock)
    router = model.moe_layers()[0].router
    select = router.select

    def tip_first_token(scores, token_ids):
        chosen = select(scores, token_ids)
        chosen[0] = scores[0].topk(chosen.shape[1], largest=False).indices
        return chosen

    router.select = tip_first_token
    assert how_outputs_differ(outputs, model) is None
    router.select = lambda scores, token_ids: select(-scores, token_ids)
    assert "logits are off" in how_outputs_differ(outputs, model)


def test_a_model_that_draws_in_eval_mode_keeps_no_outputs(stock):
    model, _ = load(stock)
    model.head.register_forward_hook(lambda head, inputs, logits: logits + torch.randn_like(logits))
    assert record_outputs(model) is None
