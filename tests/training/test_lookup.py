"""Training the lookup table by the rows that were read."""

import copy
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_lightning import Architecture, LanguageModelModule, LookupConfig, OptimConfig, UserError, load
from moe_lightning.cli import run
from moe_lightning.training.optim.rows import update_rows
from tests import own
from tests.readers import curve, summary, weights

ROWS = 1009
ARCH = Architecture(20, 16, 2, 2, 8, 32, moe=None, lookup=LookupConfig(ROWS), init="torch")


def train(module, steps=3, **settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_steps=steps, accelerator="cpu", limit_val_batches=0, **quiet, **settings).fit(
        module, own.Counting()
    )
    return module.model


@pytest.mark.parametrize("is_sparse", [True, False])
def test_rows_are_updated_as_by_torchs_sparse_adam(is_sparse):
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(30, 4))
    theirs, state = copy.deepcopy(ours), {}
    optimizer = torch.optim.SparseAdam([theirs], lr=0.1, betas=(0.8, 0.9), eps=1e-12)
    for _ in range(6):
        rows, values = torch.randint(30, (1, 12)), torch.randn(12, 4)
        theirs.grad = torch.sparse_coo_tensor(rows, values, (30, 4), check_invariants=True)
        optimizer.step()
        read_by_padding = torch.zeros(30, 4).index_fill(0, torch.arange(30), 1).to_sparse(1) * 0
        ours.grad = theirs.grad + read_by_padding if is_sparse else theirs.grad.to_dense()
        with torch.no_grad():
            update_rows({"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-12, "weight_decay": 0.0}, ours, state)
    torch.testing.assert_close(ours, theirs)


class WholeTable(TorchDispatchMode, Callback):
    """Notes the operators of the third step that get or make a dense tensor of the table's size."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves((args, result)):
            if torch.is_tensor(each) and not each.is_sparse and each.numel() >= ROWS * 16:
                self.operators.add(func.overloadpacket.__name__)
        return result

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 4:
            self.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 5:
            self.__exit__(None, None, None)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_step_touches_only_the_rows_that_it_read(name):
    module, spy = LanguageModelModule(ARCH, optim=OptimConfig(name=name, decay_all=True)), WholeTable()
    model = train(module, callbacks=[spy], gradient_clip_val=0.01, accumulate_grad_batches=2)
    assert spy.operators == {"embedding", "index_select", "index_copy_"}
    pairs = {(-1, first) for first in range(12)} | {(n, n + 1) for n in range(18)}
    assert 0.9 * len(pairs) <= model.lookup.weight.any(1).sum() <= len(pairs)
    assert not model.lookup.sparse


@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_a_first_step_with_clipping_is_that_of_a_dense_gradient(clipping):
    class Dense(LanguageModelModule):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1, eps=1e-3, weight_decay=0)

    optim = OptimConfig(lr=0.1, eps=1e-3, weight_decay=0, schedule="constant", warmup_steps=0)
    settings = {"gradient_clip_val": 0.005, "gradient_clip_algorithm": clipping, "accumulate_grad_batches": 2}
    ours, dense = (
        train(cls(ARCH, optim=optim, seed=0), 1, **settings) for cls in (LanguageModelModule, Dense)
    )
    assert ours.lookup.weight.any() and not dense.lookup.weight.grad.is_sparse
    torch.testing.assert_close(ours.state_dict(), dense.state_dict())


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_it_trains_in_other_precisions(precision):
    table = train(LanguageModelModule(replace(ARCH, n_layers=1)), precision=precision).lookup.weight
    assert table.any() and table.isfinite().all()


def test_a_run_with_a_table_continues_exactly_loads_and_is_not_exported(fit_small, tmp_path):
    flags = "--model.arch.lookup.rows=500", "--model.arch.lookup.order=3", "--model.optim.embedding_lr=0.05"
    folder = fit_small("run", *flags, "--checkpoint.keep_every_n_steps=2")
    continued = fit_small("continued", *flags, f"--ckpt_path={folder / 'checkpoints/step-00000002.ckpt'}")
    torch.testing.assert_close(weights(continued), weights(folder), rtol=0, atol=0)
    assert curve(folder, "optim/embedding_lr")
    model, _ = load(folder)
    assert model.lookup.weight.any() and model.arch.lookup == LookupConfig(500, 3)
    assert summary(folder)["total_parameters"] == sum(weight.numel() for weight in model.parameters())
    with pytest.raises(UserError, match="computes a model with: lookup"):
        run(["export", str(folder), str(tmp_path / "exported")])


@pytest.mark.slow
def test_a_table_and_parts_of_ones_own_train_on_another_device_as_on_the_cpu(
    small_flags, fit_small, on_device, tmp_path
):
    flags = ["--model.arch.lookup.rows=500", "--model.arch.moe.by_layer.1.num_experts=6"]
    flags += ["--model.arch.parts.attention=examples.value_embeddings.ValueEmbeddings"]
    on_device(
        "fit", *small_flags, *flags, "--trainer.accelerator=pretend", f"--run_dir={tmp_path / 'device'}"
    )
    on_cpu = fit_small("cpu", *flags)
    assert weights(tmp_path / "device")["lookup.weight"].any()
    assert summary(tmp_path / "device")["val_loss"] == pytest.approx(summary(on_cpu)["val_loss"], abs=1e-3)
