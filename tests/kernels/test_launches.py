"""What would leave a GPU idle, counted on the stand-in device: waits for it, and small launches."""

import pytest
import torch
from lightning.pytorch import Callback

from moe_lightning import Architecture, CausalLM, MoEConfig, cli
from moe_lightning.model.architecture import RouterConfig

LAYERS = 2
STEP = {}  # what `CountSecondStep` has found


def take_counts():
    """The waits and the launches since the last call. A blocking copy to the device waits too."""
    from tests.pretend_device import LAUNCHES, UPLOADS, WAITS

    counts = {"waits": dict(WAITS + UPLOADS), "launches": LAUNCHES.total()}
    for counter in (WAITS, UPLOADS, LAUNCHES):
        counter.clear()
    return counts


class CountSecondStep(Callback):
    def on_train_start(self, trainer, _):
        trainer.optimizers[0].register_step_post_hook(lambda *_: self.note("optimizer"))

    def on_train_batch_start(self, trainer, *_):
        self.is_second = trainer.global_step == 1
        take_counts()

    def on_before_backward(self, *_):
        self.note("forward")

    def on_before_optimizer_step(self, *_):
        self.note("backward")

    def on_train_batch_end(self, *_):
        self.note("balancers")

    def note(self, phase):
        if self.is_second:
            STEP[phase] = take_counts()


def count_a_step(flags):
    cli.run(["fit", *flags, f"--trainer.callbacks+={__name__}.CountSecondStep"])
    return STEP


def test_a_step_waits_once_a_layer_and_batches_muon(on_device, small_corpus, tmp_path):
    flags = ["--config=characters", f"--data.source={small_corpus}", f"--run_dir={tmp_path / 'run'}"]
    flags += ["--data.batch_size=1", "--data.val_tokens=128", "--trainer.max_steps=3"]
    flags += ["--monitor.pictures=false", "--monitor.sample_tokens=0", "--monitor.probe_tokens=0"]
    flags += ["--trainer.accelerator=pretend", "--trainer.val_check_interval=1.0"]
    step = on_device(count_a_step, flags).value
    assert step["forward"]["waits"] == {"kernels/sorting.py:ends_on_cpu": LAYERS}
    assert step["backward"]["waits"] == step["optimizer"]["waits"] == step["balancers"]["waits"] == {}
    assert 0 < step["optimizer"]["launches"] <= 90  # one matrix at a time, they are 180


def waits_of_both_passes(moe):
    arch = Architecture(vocab_size=32, d_model=16, n_layers=LAYERS, moe=moe, ffn_bias=True)
    model = CausalLM(arch, "sorted", seed=0)
    ids = torch.arange(16).view(2, 8)
    expected = torch.autograd.grad(model(ids, targets=ids).loss, list(model.parameters()))
    model.to("pretend")
    ids = ids.to("pretend")
    take_counts()
    loss = model(ids, targets=ids).loss
    forward = take_counts()["waits"]
    loss.backward()
    backward = take_counts()["waits"]
    torch.testing.assert_close([parameter.grad.cpu() for parameter in model.parameters()], list(expected))
    return sum(forward.values()), sum(backward.values())


@pytest.mark.parametrize(
    "moe",
    [MoEConfig(capacity_factor=1.0), MoEConfig(top_k=4, router=RouterConfig("ReLURouter"))],
    ids=["dropped tokens", "empty slots"],
)
def test_other_routings_wait_no_more(on_device, moe):
    assert on_device(waits_of_both_passes, moe).value == (LAYERS, 0)
