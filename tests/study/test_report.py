"""The verdict's forms, from run folders whose summaries are written here, with figures worked by hand."""

import csv
import io
import json
import math
import warnings
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from moe_lightning.config.run_config import RunConfig
from moe_lightning.launch.launcher import unfinished
from moe_lightning.launch.prices import store_prices
from moe_lightning.launch.provenance import describe_machine
from moe_lightning.model.architecture import Architecture, MoEConfig
from moe_lightning.report.markdown import markdown_page
from moe_lightning.report.spreadsheet import as_text, from_text
from moe_lightning.report.terminal import print_sections
from moe_lightning.shipped import SHIPPED_STUDIES
from moe_lightning.study.api import write_results
from moe_lightning.study.caveats import caveats_of_results
from moe_lightning.study.design.arms import Arm, ArmSize, Study
from moe_lightning.study.design.definition import ArmDefinition
from moe_lightning.study.design.protocol import StudyProtocol
from moe_lightning.study.judging.gathering import gather
from moe_lightning.study.judging.outline import plan_study
from moe_lightning.study.reporting import plots
from moe_lightning.study.reporting.answer import added_controls
from moe_lightning.study.reporting.sections import detail_sections, plan_sections, reproduction_section
from moe_lightning.study.reporting.verdict import verdict_section
from moe_lightning.study.results import read_results
from moe_lightning.study.running.estimates import measure_paces
from moe_lightning.study.running.runs import StudyRuns

NAME = "<img src=x onerror=alert(1)> [red]*a*|_b_ $\\frac$ :smile:"
SAMPLE = "\n</pre><script>document.title='taken'</script>&amp;"
STORED = Path(__file__).with_name("version_1")


def make_arm(name, moe, flops, active):
    config = RunConfig().with_arch(Architecture(n_layers=1, moe=moe)).with_steps(100)
    return Arm(ArmDefinition(name), config, ArmSize(5000, active, flops), tokens_per_step=10)


def finished(root, name=NAME, rounds=None, moe_loss=1.5, slowness=lambda run: 1, bypassed=None, figures=None):
    """The MoE takes 4 times the baseline's 10 s, and its loss is halfway between the baseline's two.

    `figures` are more keys for the summaries, by arm.
    """
    arms = [make_arm(name, MoEConfig(2, 1), 400, 1100), make_arm("dense", None, 100, 1000)]
    runs = StudyRuns(Study(name, arms, arms[1], StudyProtocol([0, 1, 2]), "f00d", 2000), root)
    machine = describe_machine(1)
    dense, moe = rounds or ([0.1] * 24, [0.4] * 24)
    while waiting := unfinished(runs.known):
        for run in waiting:
            is_moe = run.arm == name
            loss = moe_loss + 0.01 * (run.seed - 1) if is_moe else 2 - math.log(run.steps / 100, 4)
            seconds = run.steps * (0.4 if is_moe else 0.1) * slowness(run)
            end = {"step": run.steps, "tokens": 10 * run.steps, "train_seconds": seconds}
            halfway = {key: value // 2 for key, value in end.items()}
            summary = {
                **end,
                "steps": run.steps,
                "val_loss": loss,
                "history": [halfway | {"val_loss": 1.2 if is_moe else 3.0}, end | {"val_loss": loss}],
                "device": "cpu",
                "sample": SAMPLE,
                "expert_usage": [[0.3, 0.7]] if is_moe else None,
                "bypassed_fast_paths": bypassed if bypassed and is_moe else {},
                **vars(arms[0 if is_moe else 1].size),
                **(figures or {}).get(run.arm, {}),
            }
            run.path.mkdir(parents=True)
            (run.path / "summary.json").write_text(json.dumps(summary))
            (run.path / "machines.json").write_text(json.dumps([machine]))
        store_prices(runs.prices_file, {"dense": dense, name: moe}, machine | {"in_turns": True})
    return runs, gather(runs, "compare ```")


def results_of(*arguments, **options):
    return finished(*arguments, **options)[1]


def with_arm(results, name, **changes):
    return replace(results, arms={**results.arms, name: replace(results.arms[name], **changes)})


def new_caveats(results):
    """Those that apply to it, but that it did not have when it was gathered."""
    return [caveat for caveat in caveats_of_results(results) if caveat.text not in results.caveats]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    write_results(*finished(root))
    return root


@pytest.fixture(scope="module")
def found(folder):
    return read_results(folder / "results.json")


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
    verdict = verdict_section(found)
    assert verdict.lead == (
        f"{NAME} wins against dense at equal tokens: the difference in loss is -0.5000 nats per token "
        f"(95% interval -0.5248 to -0.4752). At equal time {NAME} loses: +0.5000 (95% interval +0.4752 to "
        "+0.5248); 2 caveats below could undo this."
    )
    assert verdict.statements[1] == (
        f"At equal time: A step of {NAME} takes 4.000 times as long as one of dense (4.000 to 4.000), "
        "and the interval allows for that range."
    )


def test_the_baselines_cost_is_read_between_its_complete_runs(found):
    assert vars(found.arms[NAME].baseline_needs) == pytest.approx({"tokens": 2, "flops": 0.5, "seconds": 0.5})


def test_only_the_caveats_that_apply_are_given(found):
    expected = ["up to 2.0 passes", "active parameters differ by +10.0%", "tunes no", "from 1.2000 to 1.5000"]
    assert verdict_section(found).points == [f"Caveat: {each}" for each in found.caveats[1::2]]
    assert all(part in caveat for part, caveat in zip(expected, found.caveats, strict=True))


def test_markup_stays_text_in_the_page_which_needs_no_other_file(folder):
    page = Page((folder / "report.html").read_text())
    assert NAME in page.texts and f"\n{SAMPLE}" in page.texts
    assert "script" not in page.tags
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"]


def test_markup_stays_text_in_markdown(folder):
    page = Page(MarkdownIt().enable("table").render((folder / "results.md").read_text()))
    assert page.texts.count(NAME) == 7  # the title, and a cell in each table
    assert page.sources == ["plot.png"]
    assert "compare ```\n" in page.texts


def test_markup_stays_text_in_the_terminal(found):
    output = io.StringIO()
    print_sections(detail_sections(found), output)
    assert sum(line.startswith(f" {NAME} ") for line in output.getvalue().splitlines()) == 6


def test_results_of_format_version_1_still_render():
    page = markdown_page("", detail_sections(read_results(STORED / "results.json")))
    assert "| moe | 1.1387 | 1.6428 | +0.0135 | -0.1123 to +0.1393 | cannot tell |" in page


@pytest.mark.parametrize(
    "file", sorted(SHIPPED_STUDIES.glob("*/results.json")), ids=lambda file: file.parent.name
)
def test_the_results_of_a_shipped_study_give_the_differences_that_its_report_states(file):
    results = read_results(file)
    verdict = markdown_page("", [verdict_section(results)])
    for name, arm in results.challengers.items():
        assert f"{arm.difference.mean:+.4f}" in verdict or name in added_controls(results)
        assert f"{arm.difference.mean:+.4f}" in file.with_name("results.md").read_text()


@pytest.mark.browser
def test_a_browser_shows_names_and_samples_as_text(folder, open_page):
    page = open_page(folder / "report.html")
    assert page.title() == page.inner_text("h1") == NAME
    assert page.locator(".estimate .words b").all_text_contents() == [NAME] * 2
    assert page.locator("pre.sample").all_text_contents() == [SAMPLE] * 2
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]


def pause(run):
    return 10 if "seed-1" in str(run.path) and run.arm == "moe" else 1


def test_a_pause_in_a_run_changes_neither_steps_nor_verdict(tmp_path):
    calm = results_of(tmp_path / "a", "moe")
    paused = results_of(tmp_path / "b", "moe", slowness=pause)
    assert paused.arms["moe"].at_equal_time.steps == 400
    assert verdict_section(paused) == verdict_section(calm)


def test_a_bypassed_fast_path_is_a_caveat_next_to_a_verdict_on_time_and_nowhere_else(tmp_path):
    results = results_of(tmp_path, "moe", bypassed={"Experts.forward": "edited"})
    expected = "Caveat: moe ran without the fast path of Experts.forward (edited)."
    assert any(point.startswith(expected) for point in verdict_section(results).points)
    untimed = replace(results, equal_time=False)
    assert not any("fast path" in caveat.text for caveat in caveats_of_results(untimed))


@pytest.mark.parametrize("idle", ["moe", "dense"])
def test_steps_that_leave_the_card_idle_get_no_verdict_on_time(tmp_path, idle):
    figures = {idle: {"launch_bound": True, "filling_batch_size": 512, "filling_width": 384}}
    runs, results = finished(tmp_path, "moe", figures=figures)
    assert not (tmp_path / "budgets").exists()
    assert results.arms["moe"].at_equal_time is None
    verdict = verdict_section(results)
    assert verdict.lead.startswith("moe wins against dense at equal tokens")
    assert "At equal time there is no verdict, because the steps leave the GPU idle" in verdict.lead
    on_time = verdict.statements[1]
    assert on_time.startswith(f"At equal time: The steps of {idle} are so small")
    assert on_time.endswith("A batch size of about 512 would fill it, or a width of about 384.")
    plan = plan_study(runs, measure_paces(runs, NoLauncher()), slots=1, job=None)
    assert plan.runs_left == 0
    assert any("Expect no verdict on time for moe" in point for point in plan_sections(plan)[0].points)


class NoLauncher:
    def train(self, ready):
        assert not ready()
        return []


def test_the_report_names_the_back_end_and_says_how_busy_the_device_was(tmp_path):
    moe = {"backend": "sorted", "precision": "bf16-mixed", "flops_per_second": 2.5e13, "utilization": 0.125}
    results = results_of(tmp_path, "moe", figures={"moe": moe, "dense": {"precision": "16-mixed"}})
    (section,) = [each for each in detail_sections(results) if each.heading == "Use of the device"]
    assert section.table.rows[0] == ["moe", "sorted", "bf16-mixed", "25,000.0", "12.5%"]
    assert "The runs differ in precision: 16-mixed and bf16-mixed." in results.decisive_caveats
    asked = with_arm(results, "moe", overrides={"trainer": {"precision": "bf16-mixed"}})
    assert not any("precision" in caveat.text for caveat in caveats_of_results(asked))


def test_an_arm_has_the_size_of_the_model_that_trained(tmp_path):
    figures = {"moe": {"active_parameters": 730, "uncounted": ["The FLOPs of Latent are left out."]}}
    results = results_of(tmp_path, "moe", figures=figures)
    assert results.arms["moe"].match.off_by == pytest.approx(-0.27)
    assert any("Latent are left out" in caveat for caveat in results.decisive_caveats)


def test_a_verdict_that_the_prices_interval_would_undo_is_withdrawn(tmp_path):
    # At 2 to 8 times its steps the baseline's loss would be 1.5 to 0.5, so +0.2 might be -0.3.
    rounds = [0.1] * 24, [0.2] * 3 + [0.4] * 6 + [0.8] * 15
    found = results_of(tmp_path, "moe", rounds=rounds, moe_loss=1.2)
    difference = found.arms["moe"].at_equal_time.difference
    assert difference.interval == pytest.approx([0.1752, 0.2248], abs=1e-4)
    assert difference.interval_with_price == pytest.approx([-0.3248, 0.7248], abs=1e-4)
    verdict = verdict_section(found)
    assert (
        "At equal time moe cannot be told from dense: +0.2000 (95% interval -0.3248 to +0.7248)"
        in verdict.lead
    )
    on_time = verdict.statements[1]
    assert "seeds" not in on_time
    assert (
        "too uncertain: 2.000 to 8.000 times dense's, which moves the difference by up to 0.5000" in on_time
    )


def test_a_wide_interval_in_one_panel_leaves_the_others_axis_alone(found):
    matched = found.arms[NAME].at_equal_time
    wide = replace(matched, difference=replace(matched.difference, interval_with_price=(-50, 50)))
    tokens, time = (
        plots.overview(with_arm(found, NAME, at_equal_time=wide), plots.style_for(found)).subfigs[1].axes
    )
    assert tokens.get_xlim()[0] > -1 and time.get_xlim()[0] < -50


@pytest.mark.parametrize("name", ["专家", "\U00013460"])  # the second is in no font
def test_no_name_is_drawn_as_boxes(name, tmp_path):
    runs, found = finished(tmp_path, name)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks
        write_results(runs, found)
    label = plots.style_for(found).labels[name]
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
    write_results(*finished(tmp_path, '=A1,"é"'))
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["family"] for row in csv.DictReader(file)} == {'\'=A1,"é"', "dense"}


def test_another_version_of_ours_is_a_caveat(found):
    older = replace(found.machines[0], moe_lightning="0.0.9")
    (caveat,) = new_caveats(replace(found, machines=[older]))
    assert "trained by moe-lightning 0.0.9, and this is" in caveat.text
    (caveat,) = new_caveats(replace(found, machines=[older, *found.machines]))
    assert caveat.decisive and "several versions" in caveat.text


def test_a_study_that_began_without_a_record_of_its_inputs_says_so_in_its_verdict(found):
    recorded = replace(found, inputs=["the source of lab"])
    assert not new_caveats(recorded)
    (caveat,) = new_caveats(replace(recorded, inputs_recorded=False))
    assert caveat.decisive and "without a record of the source of lab" in caveat.text


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [("avx2", "avx2", []), ("avx2", "torch", ["differ in"]), ("torch", "torch", ["not in use"])],
)
def test_kernels_are_named_and_get_a_caveat_if_mixed_or_absent(found, ours, theirs, said):
    results = with_arm(with_arm(found, NAME, kernels=[ours]), "dense", kernels=[theirs])
    assert all(part in caveat.text for part, caveat in zip(said, new_caveats(results), strict=True))
    assert f"{theirs} kernels" in reproduction_section(results).points[0]
