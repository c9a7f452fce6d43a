import re
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe_lightning import load
from moe_lightning.analysis.probes import ProbeStore
from moe_lightning.cli import run
from tests.processes import Job
from tests.readers import curve, weights

FLAGS = [
    "--trainer.max_steps=6",
    "--trainer.val_check_interval=2",
    "--trainer.log_every_n_steps=2",
    "--model.optim.lr=0.03",
    "--model.optim.schedule=constant",
    "--model.optim.warmup_steps=0",
    "--model.arch.init=torch",
    "--model.balancers.load.scope=global",
    "--monitor.probe_tokens=160",
]


def routes(folder):
    return {
        step: (ids.tolist(), experts.tolist()) for step, ids, experts in ProbeStore(folder).read(until=99)
    }


@pytest.fixture(scope="module")
def alone(small_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe") / "run"
    run(["fit", *small_flags, *FLAGS, "--monitor.pictures=true", f"--run_dir={folder}"])
    return folder


def test_it_changes_no_weight_and_no_random_state(fit_small):
    noisy = [
        *FLAGS,
        "--model.arch.dropout=0.1",
        "--model.arch.moe.router.noise=0.5",
        "--model.balancers.b=SignBias",
    ]
    watched, state = fit_small("on", *noisy), torch.get_rng_state()
    unwatched = fit_small("off", *noisy, "--monitor.probe_tokens=0", "--monitor.diagnose=false")
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(weights(watched), weights(unwatched), rtol=0, atol=0)
    assert list(routes(watched)) == [0, 2, 4, 6] and not (unwatched / "probe").exists()


@torch.no_grad()
def test_it_keeps_the_models_routes_and_logs_their_churn(alone):
    kept = routes(alone)
    ids, last = kept[6]
    assert torch.tensor(ids).shape == (10, 16)
    assert [routing.experts.tolist() for routing in load(alone)[0](torch.tensor(ids)).routings] == last
    for step, churn in curve(alone, "churn/layer_1"):
        pairs = zip(kept[step][1][1], kept[step - 2][1][1], strict=True)
        assert 0 < churn == pytest.approx(sum(len(set(now) - set(before)) for now, before in pairs) / 320)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "expert_parallel"])
def test_two_processes_with_half_the_batch_see_the_same(alone, small_flags, tmp_path, strategy):
    flags = [*small_flags, *FLAGS, f"--trainer.strategy={strategy}", "--data.batch_size=2"]
    together = Job(tmp_path / "run", flags, processes=2).finish()
    assert routes(together) == routes(alone)
    for tag in ("churn/layer_0", "expert_similarity/layer_1", "router_grad_norm/layer_1"):
        assert dict(curve(together, tag)) == pytest.approx(dict(curve(alone, tag)), rel=1e-3, abs=1e-5)


def test_a_continued_run_forgets_the_probes_past_its_checkpoint(alone, fit_small, tmp_path):
    folder = fit_small("run", *FLAGS, "--trainer.max_steps=4")
    store = ProbeStore(folder)
    shutil.copy(store.path(0), store.path(5))
    fit_small("run", *FLAGS, "--monitor.pictures=true")
    assert routes(folder) == routes(alone)
    assert curve(folder, "churn/layer_0") == curve(alone, "churn/layer_0")
    ours, whole = (
        EventAccumulator(str(each)).Reload().Images("probe/usage_over_time") for each in (folder, alone)
    )
    assert ours[-1].encoded_image_string == whole[-1].encoded_image_string


def test_a_probe_of_another_size_starts_afresh(alone, fit_small, tmp_path):
    shutil.copytree(alone, tmp_path / "run")
    folder = fit_small("run", *FLAGS, "--trainer.max_steps=10", "--monitor.probe_tokens=32")
    assert [step for step, _ in curve(folder, "churn/layer_0")] == [2, 4, 6, 10]


def test_tensorboard_shows_typical_tokens_as_they_are(fit_small, tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    (tmp_path / "markup.txt").write_text("<*`$ \n" * 200)
    flags = (
        "--model.arch.moe.router.class_path=HashRouter",
        "--model.arch.moe.num_experts=16",
        "--data.holdout=tail",
    )
    events = EventAccumulator(
        str(fit_small("run", f"--data.source={tmp_path / 'markup.txt'}", *flags))
    ).Reload()
    (event,) = events.Tensors("typical_tokens/layer_0/text_summary")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert re.findall("<[^>]*>", html) == ["<pre>", "<code>", "</code>", "</pre>"]
    assert sorted(re.findall(r"(\S+) 100%", html)) == sorted(["&lt;", "*", "`", "$", "␣", "↵"] * 2)
