"""The page, in headless Chromium."""

import json
import re
from pathlib import Path

import pytest
import torch

from moe_lightning.analysis import page as pages
from moe_lightning.analysis import transformers_model
from moe_lightning.analysis.spelling import visible
from moe_lightning.cli import run
from moe_lightning.data.tokenize.tokenizers import train_bpe
from moe_lightning.model.architecture import Architecture, MoEConfig
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint import checkpoint_contents, write_file
from tests.analysis.families import build, save
from tests.browser import note_troubles

pytestmark = pytest.mark.browser

MARKUP = '</script><script>document.title="run"</script> <!-- <img src=x> **bold** $x$ &amp; {{ 1 }}'
TEXT = f"{MARKUP}\n\tПривет, 世界"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def show(browser):
    """`show(result)` opens its page, which must raise no error and load nothing but itself."""
    pages, troubles = [], []

    def show(result, **device):
        pages.append(page := browser.new_page(**device or {"viewport": {"width": 1200, "height": 800}}))
        note_troubles(page, troubles)
        page.goto(Path(result["report"]).as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert not troubles


@pytest.fixture(scope="module")
def deep(tmp_path_factory, small_corpus):
    """The analysis of a transformers model with 24 layers of 32 experts, top 8."""
    folder = tmp_path_factory.mktemp("deep")
    sizes = {"num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8}
    save(build("granitemoe", **sizes), folder)
    (folder / "other.txt").write_text(TEXT * 5)
    flags = ["--context_length=32", "--data.val_tokens=256", "--knockout_budget=320", "--text=the quick fox"]
    flags += [f"--output={folder}/page.html", "--sources", str(small_corpus), f"{folder}/other.txt"]
    run(["analyze", str(folder), "--intervention_tokens=96", *flags])
    return json.loads((folder / "page.json").read_text())


@pytest.fixture(scope="module")
def sick(tmp_path_factory, small_corpus):
    """The analysis of 64 experts on three sources, with a layer whose routing has collapsed."""
    folder = tmp_path_factory.mktemp("sick")
    tokenizer = train_bpe([small_corpus.read_text(), "_" * 200, "x\n    y" * 200], 300)
    moe = MoEConfig(num_experts=64, top_k=4, d_expert=4)
    arch = Architecture(tokenizer.vocab_size, d_model=8, n_layers=3, n_heads=2, context_length=32, moe=moe)
    model = CausalLM(arch, seed=0)
    model.moe_layers()[1].router.selection_bias[:5] = 10
    write_file(folder / "model.ckpt", checkpoint_contents(model, tokenizer.to_dict()))
    sources = {
        folder / f"a source with a {'very ' * 8}long name.txt": TEXT * 9,
        folder / "lines.txt": "_" * 9000,
    }
    for path, text in sources.items():
        path.write_text(text)
    flags = [
        "--data.val_tokens=1200",
        "--knockout_budget=400",
        "--text=abcd\nef\nghijk\n" + "lmnopq" * 20 + "\n    y",
    ]
    run(["analyze", str(folder / "model.ckpt"), *flags, "--sources", str(small_corpus), *map(str, sources)])
    return json.loads((folder / "analysis-model.json").read_text())


def weights_of(result, layer, token):
    (text,) = result["texts"]
    routes = zip(text["experts"][layer][token], text["weights"][layer][token], strict=True)
    return [text["tokens"][token], *(word for e, x in routes for word in f"expert {e} {x:.3f}".split())]


def tip(page):
    """Its words, if it shows whole within the window."""
    box, window = page.locator("#tip").bounding_box(), page.viewport_size
    if box is None:
        return None
    assert (
        0 <= box["x"] <= window["width"] - box["width"] and 0 <= box["y"] <= window["height"] - box["height"]
    )
    return page.inner_text("#tip").split()


def focused(page):
    return page.evaluate("document.activeElement.id")


def choice(page):
    return [page.input_value(f"#{name}") for name in ("layer", "expert", "rank")]


def background(locator):
    return locator.evaluate_all("nodes => nodes.map(node => node.style.background)")


def test_tokens_take_their_experts_colours_and_show_their_weights(fit_small, analyze, show):
    folder = fit_small("run", "--model.arch.n_layers=3", "--model.arch.moe.dense_layers=1")
    result = analyze(folder, "--text", "the quick brown fox")
    page, (text,) = show(result), result["texts"]
    tokens, colours = page.locator(".routed span"), background(page.locator("#legend .chip"))
    assert len(set(colours)) == 4 and text["experts"][0] != text["experts"][1]
    for index, layer in enumerate(["1", "2"]):
        page.select_option("#layer", layer)
        assert background(tokens) == [colours[first] for first, _ in text["experts"][index]]
        tokens.nth(4).hover()
        assert tip(page) == weights_of(result, index, 4)

    page.select_option("#rank", index=1)
    assert background(tokens) == [colours[second] for _, second in text["experts"][1]]
    page.locator("#legend .chip").nth(2).click()
    assert "Coloured where expert 2 has the" in page.inner_text("#text label")
    seconds = [colours[2] if second == 2 else "transparent" for _, second in text["experts"][1]]
    assert background(tokens) == seconds
    page.select_option("#rank", "any")
    assert seconds != background(tokens)
    assert background(tokens) == [colours[2] if 2 in pair else "transparent" for pair in text["experts"][1]]
    assert f"{result['interventions']['random']:.4f}" in page.inner_text("#interventions")
    assert page.locator("#saturation polyline").count() == 2 + 1
    page.locator("#saturation svg").press("ArrowRight")
    assert tip(page) == ["layer", "2,", "step", "4:", "100.0%"]
    page.select_option("#expert", "all")
    assert background(tokens) == [colours[first] for first, _ in text["experts"][1]]


def test_markup_stays_text_and_the_page_is_usable_at_128_experts_and_24_layers(analyze, show, tmp_path):
    tokenizer = train_bpe([MARKUP] * 3, 300)  # so Cyrillic is left in single bytes
    moe = MoEConfig(num_experts=128, top_k=8, d_expert=2)
    arch = Architecture(tokenizer.vocab_size, d_model=8, n_layers=24, n_heads=2, context_length=128, moe=moe)
    checkpoint = tmp_path / "<i>model.ckpt"
    write_file(checkpoint, checkpoint_contents(CausalLM(arch, seed=0), tokenizer.to_dict()))
    sources = {tmp_path / "<b>markup.txt": MARKUP * 20, tmp_path / "$русский$.txt": "Привет, мир. " * 20}
    for path, text in sources.items():
        path.write_text(text)
    result = analyze(checkpoint, "--text", TEXT, "--knockout_tokens=0", "--sources", *map(str, sources))
    page = show(result)

    assert page.title() == f"Routing in {checkpoint}" and "<b>markup.txt" in page.inner_text("header")
    assert page.locator("b, i, img").count() == 0 and page.locator("script").count() == 2
    assert page.inner_text(".routed") == visible(TEXT).replace("↵", "↵\n")
    page.locator(".routed span", has_text="П").hover()
    assert [line for line in page.inner_text("#tip").splitlines() if "expert" not in line] == [
        "\\xd0",
        "\\x9f",
    ]

    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    usage = page.locator("#usage canvas")
    box = usage.bounding_box()
    assert box["width"] > 128 * 6
    last_cell = {"x": box["width"] - 7, "y": box["height"] - 60}
    usage.hover(position=last_cell)
    assert page.inner_text("#tip") == f"layer 23, expert 127: {128 * result['layers'][23]['usage'][127]:.2f}"
    usage.click(position=last_cell)
    assert (page.input_value("#layer"), page.input_value("#expert")) == ("23", "127")
    typical = [token["token"] for tokens in result["layers"][23]["typical_tokens"] for token in tokens]
    assert page.locator("#expert-table bdi").all_text_contents() == typical
    assert any("<" in token for token in typical)


def test_tokens_are_shaded_by_their_number_of_experts(fit_small, analyze, show):
    folder = fit_small("run", "--model.arch.moe.router.class_path=ReLURouter", "--model.arch.moe.top_k=4")
    result = analyze(folder, "--knockout_tokens=0")
    page = show(result)
    page.select_option("#layer", "1")
    counts = map(len, result["texts"][0]["experts"][1])
    pairs = set(zip(counts, background(page.locator("#demand-texts .routed span")), strict=True))
    assert len(pairs) == len(dict(pairs)) > 1
    assert result["layers"][1]["most_experts"][0]["token"] in page.inner_text("#demand-table")


def test_the_keyboard_reaches_every_figure_and_keeps_its_place(deep, show):
    page = show(deep)
    page.focus("#legend-30")
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert (focused(page), choice(page)[1]) == ("legend-31", "31")
    for key, token in [("Tab", 0), ("ArrowRight", 1), ("End", 12), ("ArrowLeft", 11)]:
        page.keyboard.press(key)
        assert tip(page) == weights_of(deep, 0, token)
    page.keyboard.press("Escape")
    assert tip(page) is None

    page.keyboard.press("Tab")  # the whole text is one stop
    assert focused(page) == "usage-map"
    for key in ("ArrowDown", "ArrowDown", "ArrowLeft", "Enter", "ArrowLeft"):
        page.keyboard.press(key)
    assert (focused(page), choice(page)[:2]) == ("usage-map", ["2", "30"])
    assert tip(page) == f"layer 2, expert 29: {32 * deep['layers'][2]['usage'][29]:.2f}".split()
    for key in ("Tab", "Tab", "End", "Enter"):
        page.keyboard.press(key)
    assert (focused(page), choice(page)[0]) == ("layer-23", "23")
    page.press("#row-5", "Enter")
    assert (focused(page), choice(page)[1]) == ("row-5", "5")


def test_on_a_phone_the_page_fits_and_a_tap_shows_figures_that_stay(deep, show):
    page = show(deep, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator(".routed span").last.tap()
    page.wait_for_timeout(100)
    assert tip(page) == weights_of(deep, 0, 12)
    page.locator("#text h2").tap()
    assert tip(page) is None

    usage = page.locator("#usage canvas")
    box = usage.bounding_box()
    assert box["x"] + box["width"] <= 390
    usage.tap(position={"x": box["width"] - 8, "y": box["height"] - 60})
    page.wait_for_timeout(100)
    assert choice(page)[:2] == ["23", "31"] and tip(page)[:4] == ["layer", "23,", "expert", "31:"]
    page.locator("#similarity canvas").tap(position={"x": 150, "y": 5})
    assert tip(page)[:2] == ["expert", "0,"]
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_choice_is_in_the_address_and_comes_back(deep, show):
    page = show(deep)
    for name, value in {"layer": "1", "expert": "7", "rank": "3"}.items():
        page.select_option(f"#{name}", value)
    shown = background(page.locator(".routed span"))
    page.click("nav >> text=Sources")
    assert page.url.endswith("#layer=1&expert=7&rank=3") and page.evaluate("scrollY") > 1000
    page.goto("about:blank")
    for come_back in (page.go_back, page.reload):
        come_back()
        assert choice(page) == ["1", "7", "3"] and page.inner_text("#text .layer-number") == "1"
        assert background(page.locator(".routed span")) == shown
    page.goto(page.url.replace("layer=1&expert=7", "layer=23&expert=99"))
    page.locator("#text .layer-number", has_text="23").wait_for()
    assert choice(page) == ["23", "all", "3"]


def test_a_knock_out_stands_beside_its_base_and_its_noise(deep, show):
    page, found = show(deep), deep["knockouts"]
    assert len({found["val_loss"], deep["val_loss"], deep["interventions"]["learned"]}) == 3
    section = page.inner_text("section:has(#knockouts)")
    assert f"from a loss of {found['val_loss']:.4f} on 64 tokens" in section
    assert f"covered 5 of {found['chosen']} experts" in section and "too noisy to read" in section
    layer, expert = next(
        (n, e)
        for n, rises in enumerate(found["increase"])
        for e, rise in enumerate(rises)
        if rise is not None
    )
    page.select_option("#layer", str(layer))
    rise, error = (found[key][layer][expert] for key in ("increase", "standard_error"))
    assert f"{rise:+.4f} ± {error:.4f}" in page.inner_text(f"tr:has(#row-{expert})")


def test_what_is_left_out_is_said_and_has_no_column(show, analyze, small_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "MAX_PAIRS", 1)
    monkeypatch.setattr(transformers_model, "SCORES", (torch.exp2,))  # so that none explains the weights
    save(build("granitemoe"), tmp_path)
    flags = ["--data.val_tokens=64", "--knockout_tokens=0", f"--output={tmp_path}/page.html"]
    written = analyze(tmp_path, "--context_length=32", *flags, "--sources", str(small_corpus))
    page = show(written)
    assert "Left out: router entropy and largest logit" in page.inner_text("header")
    assert "The JSON has" in page.inner_text("#pairs")
    assert "logit" not in page.inner_text("#layer-table")
    assert written["layers"][0]["similarity"]


@pytest.mark.parametrize("width", [390, 768, 1000])
@pytest.mark.parametrize("state", ["sick", "deep"])
def test_nothing_is_off_the_screen_and_no_lettering_is_small(state, width, show, request):
    page = show(request.getfixturevalue(state), **PHONE | {"viewport": {"width": width, "height": 800}})
    troubles = """width => [...document.querySelectorAll("body *")].filter((node) => {
        const box = node.getBoundingClientRect();
        const hasText = [...node.childNodes].some((child) => child.data?.trim());
        const isSmall = hasText && parseFloat(getComputedStyle(node).fontSize) < 11;
        return box.width > 0 && (box.left < 0 || box.right > width || isSmall);
    }).map((node) => node.outerHTML.slice(0, 80))"""
    for layer in ("0", "1"):
        page.select_option("#layer", layer)
        assert page.locator("#expert-table .typical").count() > 0
        assert page.evaluate(troubles, width) == []
    assert page.locator("nav").bounding_box()["height"] < 80  # it covers that much of every screen


def test_the_first_screen_of_a_phone_has_the_answer_and_what_is_wrong(sick, show):
    page = show(sick, **PHONE)
    low, high = sick["by_token"]["increase"]["interval"]
    assert f"95% interval {low:+.4f} to {high:+.4f}" in page.inner_text("#answer")
    collapse = page.locator("#findings .sick", has_text="collapsed in layer 1")
    assert page.locator("#answer").bounding_box()["y"] < collapse.bounding_box()["y"] < 700
    assert collapse.locator("code").first.inner_text() == "--model.balancers.load=SwitchLoss"
    for row, layer in zip(
        page.locator("#explained tbody tr").all(), sick["by_token"]["explained"], strict=True
    ):
        shown = [float(cell.removesuffix("%")) / 100 for cell in row.inner_text().split()[1:]]
        assert shown == pytest.approx([layer["value"], layer["chance"]], abs=6e-4)
    assert f"{sick['interventions']['by_token']:.4f}" in page.inner_text("tr:has-text('a fixed table')")


def test_down_and_up_move_by_a_line_of_the_text_whether_it_ends_or_wraps(sick, show):
    page = show(sick, **PHONE)
    page.locator(".routed span", has_text="b").focus()
    for key, letter in [("ArrowUp", "b"), ("ArrowDown", "f"), ("ArrowDown", "h"), ("ArrowUp", "f")]:
        page.keyboard.press(key)
        assert page.inner_text(":focus") == letter
    page.locator(".routed span", has_text="m").first.focus()
    before = page.locator(":focus").evaluate("node => [node.offsetLeft, node.offsetTop]")
    page.keyboard.press("ArrowDown")
    after = page.locator(":focus").evaluate("node => [node.offsetLeft, node.offsetTop]")
    assert after == pytest.approx([before[0], before[1] + 24], abs=6)


def test_a_token_with_a_line_end_indents_the_next_line(sick, show):
    assert sick["texts"][0]["tokens"][-2].startswith("↵␣")
    assert show(sick).inner_text(".routed").endswith("q↵\n␣␣␣␣y")


def test_each_column_and_sign_is_explained_in_its_own_section(sick, show):
    page = show(sick, **PHONE)
    for section in ("#layers", "#experts", "#hash"):
        notes = " ".join(page.locator(f"{section} .note").all_inner_texts()).lower()
        headings = page.locator(f"{section} th").all_text_contents()[1:]
        assert len(headings) >= 3 and all(heading.split(" (")[0] in notes for heading in headings)
    for section in ("#experts", "section:has(#knockouts)"):
        assert re.search("± .*standard error: how far", page.locator(f"{section} .note").first.inner_text())
    card = page.locator("#expert-table tbody tr").first.locator("td")
    labels = card.evaluate_all("cells => cells.map(cell => getComputedStyle(cell, '::before').content)")
    assert [label.strip('" ') for label in labels] == page.locator("#expert-table th").all_text_contents()
