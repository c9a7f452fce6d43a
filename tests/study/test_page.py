"""The report as its reader meets it. Its states are made of recorded results, so nothing trains."""

import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from moe_lightning.report.html import html_page
from moe_lightning.report.latex import latex_table, latex_tables
from moe_lightning.report.markdown import markdown_page
from moe_lightning.report.sections import Section, Table
from moe_lightning.shipped import SHIPPED_STUDIES
from moe_lightning.study.judging.statistics import difference_between
from moe_lightning.study.reporting import plots
from moe_lightning.study.reporting.arms import arms_section
from moe_lightning.study.reporting.files import write_report
from moe_lightning.study.reporting.order import page_sections, terminal_sections
from moe_lightning.study.reporting.verdict import verdict_section
from moe_lightning.study.results import Difference, ShownRun, read_results
from tests.browser import DESKTOP, FIRST_SCREEN, PHONE, TABLET, assert_readable

RECORDED = sorted(file.parent.name for file in SHIPPED_STUDIES.glob("*/results.json"))
SPECIAL = r"[a]_b & 5% #1 $x^2$ {c} ~\input{d} <e|f> --g"


def recorded(name="dense_vs_moe"):
    return read_results(SHIPPED_STUDIES / name / "results.json")


def with_arm(results, name, **changes):
    return replace(results, arms={**results.arms, name: replace(results.arms[name], **changes)})


def first_seeds(group, count):
    return group and replace(group, val_losses=group.val_losses[:count])


def with_differences(results, name, differences):
    """The study has only so many seeds, and on each the arm ends so far above the baseline."""
    count = len(differences)
    arms = {
        key: replace(first_seeds(arm, count), at_equal_time=first_seeds(arm.at_equal_time, count))
        for key, arm in results.arms.items()
    }
    theirs = arms[results.baseline].val_losses
    ours = [loss + each for loss, each in zip(theirs, differences, strict=True)]
    return with_arm(
        replace(results, arms=arms), name, val_losses=ours, difference=difference_between(ours, theirs)
    )


def undone_by_price():
    """The seeds alone would give a loss at equal time."""
    results = recorded()
    difference = Difference(
        0.0516,
        (0.0245, 0.0786),
        "cannot tell",
        price_moves_by=0.0387,
        interval_with_price=(-0.0003, 0.1173),
        undone_by_price=True,
    )
    return with_arm(
        results, "moe", at_equal_time=replace(results.arms["moe"].at_equal_time, difference=difference)
    )


def diverged(arm):
    return replace(
        arm,
        val_loss=None,
        val_losses=[None] * len(arm.seeds),
        diverged=dict.fromkeys(map(str, arm.seeds), "the loss is not finite"),
        curves=[],
        difference=Difference(None, None, "diverged"),
        at_equal_time=None,
        shown=replace(arm.shown, expert_usage=None, sample=None),
    )


def crowded():
    """Twelve arms with long names on a mix of sources. One diverged, and one of 64 experts collapsed."""
    results = recorded()
    moe = replace(results.arms["moe"], against_total_twin=None)
    names = [f"top_2_of_64_with_a_shared_expert_and_a_sigmoid_router_{number}" for number in range(9)]
    arms = dict.fromkeys([*names, SPECIAL], moe)
    collapsed = [0.6, 0.2, 0.1, 0.05, 0.03, 0.02] + [0.0] * 58
    arms[names[0]] = replace(moe, shown=ShownRun(moe.seeds[0], list(range(12)), [collapsed] * 12, "a" * 200))
    arms[names[1]] = diverged(moe)
    arms["dense"] = results.arms["dense"]
    sources = {
        f"corpora/a/long/path/to/the/{kind}/shard-00000-of-00001.jsonl": 1 for kind in ("code", "prose")
    }
    caveats = ["The data leaks: 12% of the validation text is in the training text."]
    results = replace(
        results,
        arms=arms,
        baseline_config={"data": {"source": sources}},
        caveats=caveats,
        decisive_caveats=caveats,
    )
    for number, name in enumerate(names[2:]):
        results = with_differences(results, name, [0.02 * (number - 3) + each for each in (-0.01, 0, 0.01)])
    return results


def one_seed():
    return with_differences(recorded(), "moe", [-0.05])


def two_tokenizers():
    """The MoE's tokens hold twice the bytes, and it trains on half as many."""
    results = recorded()
    moe = results.arms["moe"]
    dense = replace(
        results.arms["dense"], tokenizer="byte of 256", bytes_per_token=1.0, tokens=2000, filled_share=1
    )
    at_equal_flops = replace(moe.at_equal_time, difference=Difference(0.03, (0.01, 0.05), "loses"))
    moe = replace(
        moe,
        tokenizer="bpe of 512",
        bytes_per_token=2.0,
        tokens=1000,
        filled_share=1,
        equal_flops=True,
        at_equal_flops=at_equal_flops,
        against_total_twin=None,
        differs=["the tokenizer (bpe of 512 against byte of 256)"],
    )
    return replace(results, unit="bits per byte", arms={"moe": moe, "dense": dense}, why=None)


STATES = {
    "crowded": crowded,
    "two tokenizers": two_tokenizers,
    "undone by price": undone_by_price,
    "one seed": one_seed,
}


def state(name):
    return STATES[name]() if name in STATES else recorded(name)


def sections_of(results):
    return page_sections(results, Path(), Section(), [], is_html=True)


@pytest.mark.parametrize("name", [*STATES, *RECORDED])
def test_the_answer_is_two_sentences_with_a_figure_and_its_unit(name):
    results = state(name)
    first, second = verdict_section(results).lead.split(". ")
    assert re.search(rf"[-+]\d\.\d{{4}} {results.unit}", first)
    assert second.endswith(".")


def test_many_arms_are_counted_by_verdict_and_the_lowest_is_named():
    results = recorded()
    moe = replace(results.arms["moe"], against_total_twin=None, equal_time=False, at_equal_time=None)
    results = replace(
        results,
        arms={"dense": results.arms["dense"], **dict.fromkeys("abcd", moe), "e": diverged(moe)},
        decisive_caveats=[],
    )
    for name, mean in {"a": -0.1, "b": -0.2, "c": 0.0, "d": 0.1}.items():
        results = with_differences(results, name, [mean - 0.01, mean, mean + 0.01])
    # 4.303 * 0.01 / sqrt(3) = 0.0248
    assert verdict_section(results).lead.startswith(
        "Against dense at equal tokens, a and b win, d loses, c cannot be told from dense, and e has no "
        "verdict after a divergence; of all these, b has the lowest mean loss, with a difference of -0.2000 "
        "nats per token (95% interval -0.2248 to -0.1752). That is after dense has trained on "
    )


def test_between_tokenizers_all_is_in_bytes_and_the_verdict_says_what_differs():
    results = two_tokenizers()
    sections = sections_of(results)
    verdict = sections[0]
    assert "dense at equal bytes: the difference in loss is" in verdict.lead
    assert (
        "At equal FLOPs moe loses: +0.0300 (95% interval +0.0100 to +0.0500); at equal time" in verdict.lead
    )
    assert (
        verdict.charts[0]
        .estimates[0]
        .remark.startswith("moe differs from dense in the tokenizer (bpe of 512")
    )
    assert {"At equal bytes (2k)", "At equal FLOPs"} <= {section.heading for section in sections}
    assert "nats" not in html_page("", sections)

    above, below = plots.overview(results, plots.style_for(results)).subfigs
    assert [axes.get_title() for axes in below.axes] == ["At equal bytes", "At equal FLOPs", "At equal time"]
    assert above.axes[0].get_xlabel() == "training bytes"
    assert above.axes[0].lines[0].get_xdata()[-1] == 2 * results.arms["moe"].curves[0].tokens[-1]


def test_the_interval_that_decides_is_the_only_one_printed_and_plotted():
    results = undone_by_price()
    sections = sections_of(results)
    texts = html_page("", sections), markdown_page("", terminal_sections(results))
    for text in texts:
        assert text.count("-0.0003 to +0.1173") >= 2  # in the verdict, and in its table
        assert "0.0786" not in text
    assert "$-$0.0003 to +0.1173" in latex_tables(sections)
    on_time = plots.overview(results, plots.style_for(results)).subfigs[1].axes[-1]
    assert tuple(on_time.lines[0].get_xdata()) == (-0.0003, 0.1173)


@pytest.mark.parametrize(
    ("differences", "advice"),
    [
        (
            [0.01, 0.02, 0.03],
            "If the difference and its spread are as measured, about 5 seeds would settle it.",
        ),
        ([-0.01, 0.0001, 0.01], "these are too few to say how many would settle it."),
        (
            [-0.01, 0.004, 0.01],
            "these are too few to say how many would settle it.",
        ),  # about 470, by the formula
        ([0.01, 0.02], "these are too few to say how many would settle it."),
        ([0, 0, 0], "The losses are the same on every seed."),
    ],
)
def test_a_few_seeds_claim_no_more_than_they_show(differences, advice):
    verdict = verdict_section(with_differences(recorded(), "moe", differences))
    assert verdict.lead.startswith("Cannot tell moe from dense")
    assert verdict.charts[0].estimates[0].remark.endswith(advice)


@pytest.mark.parametrize("term", ["dense_total", "price", "FLOPs", "max violation", "95% interval", "arm"])
def test_a_term_is_explained_in_the_first_section_that_uses_it(term):
    for results in (recorded(), undone_by_price()):
        sections = sections_of(results)
        first = next(each for each in sections if term in repr(replace(each, terms={})))
        assert [each for each in sections if term in each.terms] == [first]


def test_each_arm_has_the_commands_for_its_curves_and_its_experts():
    results = with_arm(recorded(), "moe", runs=[f"-it's $HOME/moe/seed-{seed}" for seed in range(4)])
    commands = {
        entry.name: [shlex.split(command.text) for command in entry.commands]
        for entry in arms_section(results, Path()).entries
    }
    assert commands["moe"] == [
        ["moe-lightning", "analyze", "./-it's $HOME/moe/seed-0"],
        ["tensorboard", "--logdir", "./-it's $HOME/moe"],
    ]
    assert commands["dense"] == [["tensorboard", "--logdir", str(Path(results.arms["dense"].runs[0]).parent)]]


def test_runs_from_elsewhere_get_no_command_that_shows_other_arms_curves():
    results = with_arm(
        replace(recorded(), clock="none"), "dense", runs=[f"runs/a-{seed}" for seed in range(4)]
    )
    (entry,) = [each for each in arms_section(results, Path()).entries if each.name == "dense"]
    assert [command.text for command in entry.commands] == ["tensorboard --logdir runs/a-0"]


def test_users_text_stays_text_in_latex():
    assert latex_table(Table(["arm", "α"], [[SPECIAL, "-0.5 to +1.0×"], ["*a-1", "–"]])).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"arm & $\alpha$ \\",
        r"\midrule",
        r"{[}a]\_b \& 5\% \#1 \$x\textasciicircum{}2\$ \{c\} \textasciitilde{}\textbackslash{}input\{d\} "
        r"\textless{}e\textbar{}f\textgreater{} -{}-g & $-$0.5 to +1.0$\times$ \\",
        r"{*}a-1 & -- \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_the_tables_and_they_fit_the_page(tmp_path):
    (tmp_path / "tables.tex").write_text(latex_tables(sections_of(crowded())), encoding="utf-8")
    paper = (
        r"\documentclass{article}\usepackage{graphicx}\IfFileExists{booktabs.sty}{\usepackage{booktabs}}"
        r"{\let\toprule\hline\let\midrule\hline\let\bottomrule\hline}"
        r"\begin{document}\input{tables}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    assert "Overfull" not in result.stdout


def test_a_long_heading_over_short_figures_takes_two_lines_of_latex():
    table = Table(["the arm", "baseline steps", "95% interval"], [["a", "33", "+0.0213 to +0.0923"]])
    assert r"the arm & \shortstack[r]{baseline\\steps} & 95\% interval \\" in latex_table(table)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """`report(name)` is the page of that state, which is written once."""
    root = tmp_path_factory.mktemp("pages")

    def page_of(name):
        folder = root / name
        if not folder.exists():
            folder.mkdir()
            write_report(state(name), folder)
        return folder / "report.html"

    return page_of


@pytest.mark.browser
@pytest.mark.parametrize("name", [*STATES, *RECORDED])
def test_the_page_can_be_read_and_its_first_screen_has_the_answer(name, report, open_page):
    for width in (PHONE, TABLET, DESKTOP):
        page = open_page(report(name), width)
        assert_readable(page)
        for part in (".lead", ".chart svg"):
            box = page.locator(part).first.bounding_box()
            assert box["y"] + box["height"] <= FIRST_SCREEN


@pytest.mark.browser
@pytest.mark.parametrize("part", ["<source[^>]*>", ' class="wide"'])
def test_without_its_layouts_for_a_phone_the_page_would_be_unreadable(part, report, open_page, tmp_path):
    text = report("crowded").read_text(encoding="utf-8")
    (tmp_path / "page.html").write_text(re.sub(part, "", text), encoding="utf-8")
    with pytest.raises(AssertionError):
        assert_readable(open_page(tmp_path / "page.html"))


@pytest.mark.browser
def test_the_drawn_interval_crosses_zero_only_where_the_verdict_cannot_tell(report, open_page):
    page = open_page(report("undone by price"))
    sides = {}
    for row in page.locator(".estimate:has(.interval)").all():
        low, high, zero = row.evaluate(
            """row => [['.interval', 'x1'], ['.interval', 'x2'], ['.zero', 'x1']]
                .map(([part, end]) => row.querySelector(part)[end].baseVal.value)"""
        )
        sides[row.locator(".words span").inner_text()] = (
            "wins" if high < zero else "loses" if low > zero else "cannot tell"
        )
    assert "cannot tell: +0.0516 (-0.0003 to +0.1173)" in sides
    assert all(words.startswith(side) for words, side in sides.items())


@pytest.mark.browser
def test_a_phone_shows_each_result_under_its_heading_and_the_table_as_latex(report, open_page):
    page = open_page(report("dense_vs_moe"))
    section = page.locator("section:has(table)", has_text="At equal wall time")
    verdict = section.locator("td").last
    assert verdict.evaluate("cell => getComputedStyle(cell, '::before').content") == '"verdict"'
    section.get_by_text("This table as LaTeX").click()
    assert (
        section.locator(".latex").inner_text() in report("dense_vs_moe").with_name("tables.tex").read_text()
    )
    assert_readable(page)


@pytest.mark.browser
def test_collapsed_routing_and_several_sources_show(report, open_page):
    page = open_page(report("crowded"))
    usage = page.locator("figure:has(.heat-map)").first
    assert "38.4 times an even share. Idle: 696 of the 768 experts." in usage.inner_text()
    cells = usage.locator(".cells").first.locator("span")
    assert cells.count() == 64 and cells.last.bounding_box()["width"] >= 4
    assert cells.last.evaluate("cell => getComputedStyle(cell).backgroundColor") == "rgb(28, 33, 40)"
    assert re.search("a mix of .*code.* and .*prose", page.inner_text("body"))


@pytest.mark.browser
def test_an_arm_links_to_its_experts_page_once_that_exists(tmp_path, open_page):
    run = tmp_path / "arms" / "50% #é" / "seed-0"
    run.mkdir(parents=True)
    results = with_arm(recorded(), "moe", runs=[str(run)] * 4)
    file = tmp_path / "report.html"
    file.write_text(html_page("", [arms_section(results, tmp_path)]), encoding="utf-8")
    assert open_page(file).locator("a").count() == 0

    (run / "analysis.html").write_text("<title>experts</title>")
    file.write_text(html_page("", [arms_section(results, tmp_path)]), encoding="utf-8")
    page = open_page(file)
    page.get_by_text("What its experts learned").click()
    page.wait_for_url("**/analysis.html")
    assert page.title() == "experts"
