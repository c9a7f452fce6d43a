"""What TensorBoard gets from a run."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard import data_compat
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

from moe_lightning.cli import run
from moe_lightning.training.monitor import pictures
from moe_lightning.training.monitor.events import EventWriter
from moe_lightning.training.monitor.tags import TAGS
from moe_lightning.training.monitor.verbatim import verbatim

LOGGED, VALIDATED, EXPERTS, LAYERS = [1, 2, 4, 6], [3, 6], 40, (1, 3)


@pytest.fixture(scope="module")
def events(small_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard") / "run"
    flags = [
        "--trainer.max_steps=6",
        "--trainer.accumulate_grad_batches=3",
        "--trainer.log_every_n_steps=2",
        "--trainer.val_check_interval=3",
        "--model.arch.n_layers=4",
        "--model.arch.moe.every=2",
        f"--model.arch.moe.num_experts={EXPERTS}",
        "--model.balancers.z=ZLoss",
        "--monitor.pictures=true",
    ]
    run(["fit", *small_flags, *flags, f"--run_dir={folder}"])
    assert len(list(folder.glob("events.*"))) == 1
    return EventAccumulator(str(folder), {"histograms": 0}).Reload()


def by_layer(*names):
    return [f"{name}/layer_{layer}" for name in names for layer in LAYERS]


def steps(events, kind):
    read = getattr(events, kind.capitalize())
    return {tag: [event.step for event in read(tag)] for tag in events.Tags()[kind]}


def values(events, tag):
    return np.array([event.value for event in events.Scalars(tag)])


def test_every_scalar_is_there_on_the_axis_of_optimiser_steps(events):
    logged = ["train/loss", "train/objective", "optim/lr", "optim/grad_norm"]
    logged += [f"perf/{name}" for name in ("tokens_per_second", "flops_per_second", "utilization")]
    logged += [f"aux/{name}" for name in ("load", "load_weighted", "z", "z_weighted")]
    logged += [
        f"at_a_glance/{name}" for name in ("1_train_loss", "3_max_violation", "4_dead_experts", "6_diagnoses")
    ]
    logged += by_layer("router_entropy", "max_violation", "dead_experts", "dropped_tokens")
    logged += by_layer("largest_logit", "experts_per_token", "router_grad_norm")
    validated = [
        f"val/{name}" for name in ("loss", "perplexity", "bits_per_byte", "max_violation", "dead_experts")
    ]
    validated += ["val/experts_per_token", "at_a_glance/2_val_loss", "at_a_glance/5_churn"]
    validated += by_layer("churn", "expert_similarity")
    assert steps(events, "scalars") == dict.fromkeys(logged, LOGGED) | dict.fromkeys(validated, VALIDATED)


def test_the_objective_is_the_loss_and_the_weighted_terms(events):
    assert values(events, "aux/load_weighted") == pytest.approx(0.01 * values(events, "aux/load"))
    parts = sum(values(events, tag) for tag in ("train/loss", "aux/load_weighted", "aux/z_weighted"))
    assert values(events, "train/objective") == pytest.approx(parts)


def test_a_histogram_has_a_bucket_for_each_expert_and_the_assignments_of_one_step(events):
    assert steps(events, "histograms") == dict.fromkeys(by_layer("expert_usage"), LOGGED)
    for event in events.Histograms("expert_usage/layer_3"):
        assert event.histogram_value.bucket_limit == [expert + 0.5 for expert in range(EXPERTS)]
        assignments = 3 * 4 * 16 * 2  # micro-batches, windows, tokens, top_k
        assert sum(event.histogram_value.bucket) == assignments


def test_a_histogram_is_the_mean_of_the_steps_since_the_last(fit_small):
    flags = ["--trainer.max_steps=7", "--trainer.accumulate_grad_batches=2", "--monitor.probe_tokens=0"]
    flags += ["--model.arch.moe.capacity_factor=0.5", "--model.arch.moe.zero_experts=2"]  # drops, empty slots

    def histograms(every):
        folder = fit_small(f"every-{every}", *flags, f"--trainer.log_every_n_steps={every}")
        log = EventAccumulator(str(folder), {"histograms": 0}).Reload()
        found = log.Histograms("expert_usage/layer_1")
        return np.array([event.histogram_value.bucket for event in found]), log

    each, log = histograms(1)
    assert each.max(1) / each.mean(1) - 1 == pytest.approx(values(log, "max_violation/layer_1"), abs=1e-6)
    expected = [each[0], each[1:4].mean(0), each[4:].mean(0)]  # at steps 1, 4 and 7
    assert histograms(4)[0] == pytest.approx(np.array(expected))


def descriptions(folder):
    """By tag, as TensorBoard reads them."""
    (log,) = EventMultiplexer({"run": str(folder)}).Reload().AllSummaryMetadata().values()
    return {
        tag: each.summary_description for tag, each in log.items() if not re.match("_hparams|custom_", tag)
    }


def test_every_tag_says_what_it_means_and_what_is_healthy(events):
    described = descriptions(events.path)
    assert {"sample/text_summary", "probe/similarity", *by_layer("expert_usage", "churn")} < described.keys()
    assert [tag for tag, text in described.items() if "**Healthy:**" not in text] == []
    assert "times its weight" in described["aux/z_weighted"] and "before its weight" in described["aux/z"]


def test_your_own_tensorboard_logger_gets_descriptions_and_keeps_its_prefix(tmp_path):
    logger = TensorBoardLogger(tmp_path, prefix="mine")
    for step in (1, 2):  # as by two fits, each of which closes the file
        EventWriter(logger).add_scalars({"val_by_source/a.txt": 2.0, "optim/muon_lr": 0.1}, step)
        EventWriter(logger).add_text("diagnosis/collapse", "text", step)
        logger.finalize("success")
    described = descriptions(logger.log_dir)
    assert "one source of a mix" in described["mine-val_by_source/a.txt"]
    assert "Muon" in described["mine-optim/muon_lr"]
    assert "cure" in described["diagnosis/collapse/text_summary"]


def test_the_manual_describes_the_same_tags_in_the_same_words():
    page = (Path(__file__).parents[2] / "docs/reference/tensorboard.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\| tag \| value \| healthy \|\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    rows = [f"| `{tag.name}` | {tag.meaning} | {tag.healthy} |" for tag in TAGS]
    assert "".join(tables).splitlines() == rows


@pytest.mark.parametrize("counts", [[0, 0, 300, 100, 100, 100, 200, 0], [0, 7, 0], [5, 0, 0, 9], [0, 0]])
def test_tensorboard_draws_each_expert_at_its_own_height(counts, tmp_path):
    logger = TensorBoardLogger(tmp_path)
    EventWriter(logger).add_usage_histogram("usage", torch.tensor(counts, dtype=torch.float64), step=1)
    logger.finalize("success")
    (file,) = tmp_path.rglob("events.*")
    *_, event = LegacyEventFileLoader(str(file)).Load()
    buckets = make_ndarray(data_compat.migrate_value(event.summary.value[0]).tensor)
    heights = [0] * len(counts)
    for left, right, count in buckets:
        assert right - left == 1
        heights[round(left + 0.5)] = count
    assert heights == counts


def test_pictures_texts_and_hyper_parameters(events):
    images = ["expert_usage/heat_map", "probe/usage_over_time", "probe/co_activation", "probe/similarity"]
    assert steps(events, "images") == dict.fromkeys(images, VALIDATED)
    for tag in ("sample", *by_layer("typical_tokens")):
        assert steps(events, "tensors")[f"{tag}/text_summary"] == VALIDATED
    start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(start)
        .hparams["model.arch.moe.num_experts"]
        .number_value
        == EXPERTS
    )


def test_the_dashboard_opens_on_the_glance_and_no_chart_is_empty(events):
    tags = events.Tags()["scalars"]
    assert min(tags) == "at_a_glance/1_train_loss"
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    assert [group.title for group in layout.category][:2] == ["Is it learning?", "Is routing healthy?"]
    for chart in (chart for group in layout.category for chart in group.chart):
        assert any(re.match(chart.multiline.tag[0], tag) for tag in tags), chart.title


def test_a_dense_run_logs_nothing_of_routing(fit_small):
    folder = fit_small("dense", "--model.arch.moe=null", "--monitor.pictures=true")
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert {tag.split("/")[0] for tag in tags["scalars"]} == {"at_a_glance", "train", "val", "optim", "perf"}
    assert not tags["images"] and not tags["histograms"] and not (folder / "probe").exists()


def test_a_sample_is_not_markdown():
    html = markdown_to_safe_html(verbatim("```\n# <b>a</b> *b* $c$\n````"))
    assert html == "<pre><code>```\n# &lt;b&gt;a&lt;/b&gt; *b* $c$\n````\n</code></pre>"


def test_each_of_128_experts_in_24_layers_has_its_own_cell():
    shares = np.full((24, 128), 1 / 128)
    even = pictures.usage_heat_map(shares, range(24))
    pixels = []
    for layer, expert in [(23, 125), (23, 126), (23, 127), (22, 126)]:
        uneven = shares.copy()
        uneven[layer, expert] = 0
        changed = (pictures.usage_heat_map(uneven, range(24)) != even).any(-1)
        assert changed.any(1).sum() >= 6
        pixels.append(changed)
    assert sum(pixels).max() == 1


@pytest.mark.parametrize(("layers", "experts", "zoom"), [(1, 1, 1), (4, 8, 1), (24, 32, 2), (24, 128, 5)])
def test_a_picture_fits_tensorboards_card_or_is_a_multiple_of_it(layers, experts, zoom):
    picture = pictures.similarity_map(np.zeros((layers, experts, experts)), range(layers))
    assert picture.shape == (200 * zoom, 300 * zoom, 3)
