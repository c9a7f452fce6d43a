"""The verdict's forms, from run folders whose summaries are written here, with figures worked by hand."""

import csv
import io
import json
import math
import shutil
import warnings
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from moe_lightning.launch.prices import store_prices
from moe_lightning.launch.provenance import describe_machine
from moe_lightning.launch.runner import unfinished
from moe_lightning.model.architecture import Architecture, MoEConfig
from moe_lightning.study import plots, render, results, sections
from moe_lightning.study.arms import Arm, Study
from moe_lightning.study.caveats import clock_caveats, origin_caveats
from moe_lightning.study.definition import ArmDefinition, Protocol
from moe_lightning.study.schedule import Schedule, WholeRunSchedule
from moe_lightning.study.table import as_text, from_text

NAME = "<img src=x onerror=alert(1)> [red]*a*|_b_ $\\frac$ :smile:"
SAMPLE = "\n</pre><script>document.title='taken'</script>&amp;"
STORED = Path(__file__).with_name("version_1")


def make_arm(name, moe, flops, active):
    values = {
        "model": {"arch": Architecture(n_layers=1, moe=moe).to_dict(), "optim": {"name": "adamw", "lr": 0.1}},
        "trainer": {"max_steps": 100},
    }
    size = {"total_parameters": 5000, "active_parameters": active, "flops_per_token": flops}
    return Arm(ArmDefinition(name), values, size, tokens_per_step=10)


def finished(root, name=NAME, kind=Schedule, rounds=None, moe_loss=1.5, slowness=lambda run: 1):
    """The MoE takes 4 times the baseline's 10 s, and its loss is halfway between the baseline's two."""
    arms = [make_arm(name, MoEConfig(2, 1), 400, 1100), make_arm("dense", None, 100, 1000)]
    schedule, machine = (
        kind(Study(name, arms, arms[1], Protocol([0, 1, 2]), "f00d", 2000), root),
        describe_machine(1),
    )
    if kind is Schedule:
        dense, moe = rounds or ([0.1] * 24, [0.4] * 24)
        store_prices(schedule.clock_file, {"dense": dense, name: moe}, machine | {"in_turns": True})
    while runs := unfinished(schedule.runs):
        for run in runs:
            is_moe = run.family == name
            loss = moe_loss + 0.01 * (run.seed - 1) if is_moe else 2 - math.log(run.steps / 100, 4)
            seconds, tokens = run.steps * (0.4 if is_moe else 0.1) * slowness(run), 10 * run.steps
            history = [
                (run.steps / 2, tokens / 2, seconds / 2, 1.2 if is_moe else 3.0),
                (run.steps, tokens, seconds, loss),
            ]
            summary = {
                "history": [
                    dict(zip(("step", "tokens", "train_seconds", "val_loss"), p, strict=True))
                    for p in history
                ],
                **{"steps": run.steps, "tokens": tokens, "train_seconds": seconds, "val_loss": loss},
                **{"device": "cpu", "sample": SAMPLE, "expert_usage": [[0.3, 0.7]] if is_moe else None},
                "data_sha256": "f00d",
            }
            run.path.mkdir(parents=True)
            (run.path / "summary.json").write_text(json.dumps(summary))
            (run.path / "machines.json").write_text(json.dumps([machine]))
    return results.gather(schedule, "compare ```", {}), schedule


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    render.write_results(*finished(root))
    return root


@pytest.fixture(scope="module")
def found(folder):
    return json.loads((folder / "results.json").read_text())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_an_arm_can_win_on_tokens_and_lose_on_the_clock(found):
    # 4.303 * 0.01 / sqrt(3) = 0.0248
    assert sections.verdict(found).points[:2] == [
        f"{NAME} wins against dense at equal tokens: -0.5000 (95% interval -0.5248 to -0.4752).",
        f"{NAME} loses to dense at equal time: +0.5000 (95% interval +0.4752 to +0.5248). Its step costs "
        "4.000 times dense's (4.000 to 4.000); that range moves the difference by at most 0.0000, so the "
        "verdict holds.",
    ]


def test_the_baselines_cost_is_read_between_its_complete_runs(found):
    assert found["arms"][NAME]["baseline_needs"] == pytest.approx({"tokens": 2, "flops": 0.5, "seconds": 0.5})


def test_only_the_caveats_that_apply_are_given(found):
    expected = ["up to 2.0 passes", "active parameters differ by +10.0%", "tunes no", "from 1.2000 to 1.5000"]
    assert sections.verdict(found).points[2:] == [f"Caveat: {each}" for each in found["caveats"][1::2]]
    assert all(part in caveat for part, caveat in zip(expected, found["caveats"], strict=True))


def test_markup_stays_text_in_the_page_which_needs_no_other_file(folder):
    page = Page((folder / "report.html").read_text())
    assert NAME in page.texts and f"\n{SAMPLE}" in page.texts
    assert "script" not in page.tags
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 2


def test_markup_stays_text_in_markdown(folder):
    page = Page(MarkdownIt().enable("table").render((folder / "results.md").read_text()))
    assert page.texts.count(NAME) == 7  # the title, and a cell in each table
    assert page.sources == ["plot.png"]
    assert "compare ```\n" in page.texts


def test_markup_stays_text_in_the_terminal(found):
    output = io.StringIO()
    render.print_sections(sections.details(found), output)
    assert sum(line.startswith(f" {NAME} ") for line in output.getvalue().splitlines()) == 6


def test_results_of_format_version_1_still_render():
    stored = json.loads((STORED / "results.json").read_text())
    assert "| moe | 1.1387 | 1.6428 | +0.0135 | -0.1123 to +0.1393 | cannot tell |" in render.markdown(stored)


@pytest.mark.browser
def test_a_browser_shows_names_and_samples_as_text(folder):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        options = {"executable_path": shutil.which("chromium"), "args": ["--disable-background-networking"]}
        page = playwright.chromium.launch(**options).new_page()
        page.goto((folder / "report.html").as_uri())
        assert page.title() == page.inner_text("h1") == NAME
        assert page.locator("pre.sample").all_text_contents() == [SAMPLE] * 2
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2


def pause(run):
    return 10 if "seed-1" in str(run.path) and run.family == "moe" else 1


def test_a_pause_in_a_run_changes_neither_steps_nor_verdict(tmp_path):
    calm, paused = finished(tmp_path / "a", "moe")[0], finished(tmp_path / "b", "moe", slowness=pause)[0]
    assert paused["arms"]["moe"]["at_equal_time"]["steps"] == 400
    assert sections.verdict(paused) == sections.verdict(calm)


def test_on_the_clock_of_whole_runs_the_verdict_names_unequal_times_and_asks_for_no_seeds(tmp_path):
    def drift(run):  # in the means, these cancel
        return {0: 0.75, 1: 1.25, 2: 1}[run.seed] if "equal_time" in run.path.parts else 1

    found, _ = finished(tmp_path, "moe", WholeRunSchedule, moe_loss=1.0, slowness=drift)
    assert found["arms"]["moe"]["at_equal_time"]["runs"][0] == str(tmp_path / "equal_time/moe/seed-0")
    on_time = sections.verdict(found).points[1]
    assert on_time.startswith("Cannot tell") and "seeds" not in on_time
    assert "dense took 30 s against moe's 40 s. The machine's speed drifted" in on_time


def test_a_verdict_that_the_prices_interval_would_undo_is_withdrawn(tmp_path):
    # At 2 to 8 times its steps the baseline's loss would be 1.5 to 0.5, so +0.2 might be -0.3.
    rounds = [0.1] * 24, [0.2] * 3 + [0.4] * 6 + [0.8] * 15
    found, _ = finished(tmp_path, "moe", rounds=rounds, moe_loss=1.2)
    difference = found["arms"]["moe"]["at_equal_time"]["difference"]
    assert difference["interval"] == pytest.approx([0.1752, 0.2248], abs=1e-4)
    assert difference["interval_with_price"] == pytest.approx([-0.3248, 0.7248], abs=1e-4)
    on_time = sections.verdict(found).points[1]
    assert on_time.startswith("Cannot tell") and "seeds" not in on_time
    assert (
        "too uncertain: 2.000 to 8.000 times dense's, which moves the difference by up to 0.5000" in on_time
    )


def test_a_wide_interval_in_one_panel_leaves_the_others_axis_alone(found):
    noisy = json.loads(json.dumps(found))
    noisy["arms"][NAME]["at_equal_time"]["difference"]["interval"] = [-50, 50]
    tokens, time = plots.overview(noisy, plots.Legend(noisy)).subfigs[1].axes
    assert tokens.get_xlim()[0] > -1 and time.get_xlim()[0] < -50


@pytest.mark.parametrize("name", ["专家", "\U00013460"])  # the second is in no font
def test_no_name_is_drawn_as_boxes(name, tmp_path):
    found, schedule = finished(tmp_path, name)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks
        render.write_results(found, schedule)
    label = plots.Legend(found).labels[name]
    assert (f"arm 1 is {name}" in (tmp_path / "report.html").read_text()) == (label != name)
    assert label == "arm 1" or name == "专家"


def test_the_pdf_is_drawn_in_vectors_with_real_fonts(folder):
    pdf = (folder / "plot.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/FontFile2" in pdf
    assert b"/Subtype /Image" not in pdf and b"/Type3" not in pdf


@pytest.mark.parametrize(
    "name", ["=1+1", "+a", "-a", "@SUM(A1)", " =a", "007", "1e5", "1-2", "SEPT2", "True", "'a"]
)
def test_what_a_spreadsheet_would_change_is_marked_as_text(name):
    assert as_text(name) == f"'{name}" and from_text(as_text(name)) == name


def test_names_stay_text_in_the_table(tmp_path):
    assert [as_text(name) for name in ("2_of_8", "moe", "专家", "may")] == ["2_of_8", "moe", "专家", "may"]
    render.write_results(*finished(tmp_path, '=A1,"é"'))
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["family"] for row in csv.DictReader(file)} == {'\'=A1,"é"', "dense"}


def test_another_version_of_ours_is_a_caveat(found):
    assert not list(origin_caveats(found))
    older = {**found["machines"][0], "moe_lightning": "0.0.9"}
    assert "trained by moe-lightning 0.0.9, and this is" in next(
        origin_caveats(found | {"machines": [older]})
    )
    assert "several versions" in next(origin_caveats(found | {"machines": [older, *found["machines"]]}))


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [("avx2", "avx2", []), ("avx2", "torch", ["differ in"]), ("torch", "torch", ["not in use"])],
)
def test_kernels_are_named_and_get_a_caveat_if_mixed_or_absent(found, ours, theirs, said):
    study = json.loads(json.dumps(found))
    study["arms"][NAME]["kernels"], study["arms"]["dense"]["kernels"] = [ours], [theirs]
    assert all(part in caveat for part, caveat in zip(said, clock_caveats(study), strict=True))
    assert f"{theirs} kernels" in sections.reproduction(study).points[0]
