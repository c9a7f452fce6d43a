"""The `analyze` command."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from moe_lightning import UserError, load
from moe_lightning.analysis import effort
from moe_lightning.cli import run
from moe_lightning.runs.checkpoint import checkpoint_contents, write_file
from tests.readers import summary

SAMPLE = Path(__file__).with_name("analysis_v2.json")


@pytest.fixture(scope="module")
def finished(small_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis") / "run"
    steps = ["--trainer.max_steps=80", "--trainer.val_check_interval=40", "--model.optim.lr=0.02"]
    run(["fit", *small_flags, *steps, "--model.arch.moe.router.scale=3", f"--run_dir={folder}"])
    return folder


@pytest.fixture
def trained(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "trained")


def test_it_agrees_with_the_runs_own_validation_and_writes_what_it_prints(trained, analyze):
    result, own = analyze(trained), summary(trained)
    losses = result["interventions"]
    assert losses["learned"] == pytest.approx(own["val_loss"], abs=1e-5)
    assert min(losses["random"], losses["shuffled"]) > losses["learned"] + 0.05
    for layer, shares in zip(result["layers"], own["expert_usage"], strict=True):
        assert layer["usage"] == pytest.approx(shares, abs=1e-5)
    assert result["saturation"]["steps"] == [0, 40, 80]
    assert Path(result["report"]) == trained / "analysis.html"
    assert json.loads((trained / "analysis.json").read_text()) == result
    assert analyze(trained, "--data.batch_size=1") == result
    assert losses["by_token"] - losses["learned"] == pytest.approx(
        result["by_token"]["increase"]["mean"], abs=1e-6
    )
    assert losses["by_token"] < losses["shuffled"]
    only_random = analyze(trained, "--seed=1", "--knockout_tokens=0", "--interventions", "random")
    assert only_random["interventions"]["random"] != losses["random"]
    assert list(only_random["interventions"]) == ["learned", "random"] and not only_random["left_out"]


def test_the_format_is_that_of_its_stored_sample_which_is_replaced(trained, analyze):
    def keys(value):
        if isinstance(value, dict):
            return {key: keys(each) for key, each in value.items() if not key.endswith("findings")}
        return keys(value[0]) if value and isinstance(value, list) else None

    stored = json.loads(Path(shutil.copy(SAMPLE, trained / "analysis.json")).read_text())
    found = analyze(trained, "--text=1 2", "--knockout_tokens=16")
    assert found["format_version"] == stored["format_version"]
    for analysis in (found, stored):  # these lists may be empty
        del analysis["layers"][0]["typical_tokens"]
    assert keys(found) == keys(stored)


def test_the_summary_names_the_losses_and_the_page(trained, capsys):
    run(["analyze", str(trained / "checkpoints" / "best.ckpt"), "--knockout_tokens=0"])
    printed = capsys.readouterr().out
    assert "shuffled" in printed and str(trained / "analysis-best.html") in printed
    assert "is the router just a hash?" in printed and "95% interval" in printed
    run(["analyze", str(trained), "--data.val_tokens=16"])
    of_one_window = capsys.readouterr().out
    assert "too few tokens" in of_one_window and "too few tokens" not in printed
    assert "one window leaves no other text" in of_one_window and "by_token" not in of_one_window


def test_of_a_study_it_takes_the_first_finished_run_of_each_arm_with_experts(
    finished, fit_small, analyze, tmp_path, capsys
):
    study = tmp_path / "study"
    fit_small("study/arms/dense/seed-0", "--model.arch.moe=null")
    (study / "study.json").write_text("{}")
    with pytest.raises(UserError, match=r"no run to analyse \(dense: it is dense"):
        analyze(study)
    for folder in ("moe/seed-1", "moe/seed-2", "moe/seed-10", "wide/seed-1"):
        shutil.copytree(finished, study / "arms" / folder)
    for unfinished in ("moe/seed-1", "wide/seed-1"):
        (study / "arms" / unfinished / "summary.json").unlink()
    with pytest.raises(UserError, match="--output names one page"):
        analyze(study, "--output=page.html")
    quick = ["--knockout_tokens=0", "--interventions", "shuffled"]
    found = analyze(study, *quick)
    assert list(study.rglob("*.html")) == [study / "arms/moe/seed-2/analysis.html"]
    assert found["arms"] == {"moe": json.loads((study / "arms/moe/seed-2/analysis.json").read_text())}
    assert found["skipped"] == {"dense": "it is dense", "wide": "it has no finished run with a checkpoint"}
    run(["analyze", str(study), *quick])
    assert "arm dense is left out" in capsys.readouterr().out


def test_of_runs_that_were_compared_afterwards_it_follows_the_results(trained, fit_small, analyze, tmp_path):
    dense = fit_small("dense", "--model.arch.moe=null")
    run(["compare", "--runs", f"dense={dense}", f"moe={trained}", f"--run_dir={tmp_path / 'compared'}"])
    found = analyze(tmp_path / "compared", "--knockout_tokens=0", "--interventions", "shuffled")
    assert [Path(arm["report"]) for arm in found["arms"].values()] == [trained / "analysis.html"]
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(UserError, match="is not a study's"):
        analyze(tmp_path)


@torch.no_grad()
def test_a_text_longer_than_the_context_is_read_window_by_window(trained, analyze):
    text = "the quick brown fox knows"
    first, second = analyze(trained, "--text", text, "--text=007")["texts"]
    assert second["tokens"] == ["0", "0", "7"]
    model, tokenizer = load(trained)
    routing = model(torch.tensor([tokenizer.encode(text[16:])])).routings[1]
    assert first["experts"][1][16:] == routing.experts.tolist()
    torch.testing.assert_close(torch.tensor(first["weights"][1][16:]), routing.weights, rtol=0, atol=6e-4)


def test_hashing_specialises_by_token_and_so_by_domain(fit_small, analyze, tmp_path):
    folder = fit_small(
        "hash", "--model.arch.moe.router.class_path=HashRouter", "--model.arch.moe.num_experts=8"
    )
    sources = {tmp_path / "letters.txt": "x" * 201, tmp_path / "digits.txt": "7" * 201}
    for path, text in sources.items():
        path.write_text(text)
    result = analyze(folder, "--data.val_tokens=200", "--sources", *map(str, sources))
    assert result["sources"] == list(map(str, sources))
    assert result["saturation"]["layers"] == [[1, 1], [1, 1]]
    for layer in result["layers"]:
        letters, digits = ({e for e, share in enumerate(row) if share == 1} for row in layer["domain_shares"])
        assert len(letters) == len(digits) == 2 and letters != digits
        assert layer["domain_specialization"]["value"] == len(letters - digits) / 4
        assert layer["domain_specialization"]["chance"] < 0.1
        assert layer["vocabulary_specialization"]["value"] == 1 > layer["vocabulary_specialization"]["chance"]
        assert [token["token"] for token in layer["typical_tokens"][min(letters - digits)]] == ["x"]
    assert result["interventions"]["by_token"] == result["interventions"]["learned"]
    assert [layer["value"] for layer in result["by_token"]["explained"]] == [1, 1]
    assert "Yes: a fixed table" in (folder / "analysis.html").read_text()
    assert "hash" in result["findings"]["dead_experts"]


def test_a_router_of_ones_own_needs_allow_and_may_have_its_top_k_built_in(fit_small, analyze):
    router = "tests.analysis.routers.AlwaysTwo"
    folder = fit_small("own", f"--model.arch.moe.router.class_path={router}")
    with pytest.raises(UserError, match="--allow"):
        analyze(folder)
    result = analyze(folder, "--allow", router)
    assert list(result["interventions"]) == ["learned", "by_token", "random", "shuffled"]
    assert "top 1, 3, 4" in result["left_out"]["top_k"]


def test_a_model_from_elsewhere_needs_data_and_has_no_saturation(trained, analyze, small_corpus, tmp_path):
    model, tokenizer = load(trained)
    path = tmp_path / "model.ckpt"
    write_file(path, checkpoint_contents(model, tokenizer.to_dict()))
    with pytest.raises(UserError, match=r"--data\.source"):
        analyze(path)
    result = analyze(path, f"--data.source={small_corpus}", "--data.val_tokens=100")
    assert result["saturation"] is None and result["val_tokens"] == 100
    assert "This model has none" in (tmp_path / "analysis-model.html").read_text()


def test_one_expert_has_nothing_to_choose(fit_small, analyze):
    folder = fit_small(
        "one", "--model.arch.moe.num_experts=1", "--model.arch.moe.top_k=1", "--monitor.pictures=true"
    )
    result = analyze(folder)
    assert len(set(result["interventions"].values())) == 1 and not result["findings"]


def test_a_dense_run_is_told_so(fit_small, analyze):
    with pytest.raises(UserError, match="dense model"):
        analyze(fit_small("dense", "--model.arch.moe=null"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text="], "empty"),
        (["--text=я"], "no token for 'я'"),
        (["--text", "x" * 4097], "at most 4,096"),
        (["--data.val_tokens=2000000"], "at most 1,048,576"),
        (["--knockout_tokens=-1"], "0 or more"),
        (["--knockout_budget=3"], "one knock-out takes 16 tokens"),
        (["--intervention_tokens=0"], "1 or more"),
        (["--context_length=17"], "at most 16 tokens"),
        (["--context_length=0"], "1 or more"),
        (["--precision=bfloat16"], "in float32"),
        (["--tokenizer=byte"], "its own tokenizer"),
        (["--output={run}/summary.json/page.html"], "cannot be written"),
        (["--data.source=a", "--sources", "b"], "Leave one out"),
        (["--output={run}"], r"end in \.html"),
        (["--output={run}/summary.html"], "summary.json is not an analysis"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(trained, analyze, flags, message):
    with pytest.raises(UserError, match=message):
        analyze(trained, *(flag.format(run=trained) for flag in flags))
    assert not list(trained.glob("*.html"))


def test_it_shows_which_tokens_take_many_experts_and_which_few(fit_small, analyze):
    folder = fit_small(
        "run",
        "--model.arch.moe.router.class_path=ReLURouter",
        "--model.arch.moe.top_k=4",
        "--monitor.pictures=true",
    )
    found = analyze(folder, "--knockout_tokens=16")
    means = json.loads((folder / "summary.json").read_text())["experts_per_token_by_layer"]
    assert found["varies"] and found["saturation"]["layers"][0][-1] == 1
    for layer, mean, routes in zip(found["layers"], means, found["texts"][0]["experts"], strict=True):
        assert layer["experts_per_token"] == pytest.approx(mean, abs=1e-3)
        assert sum(n * share for n, share in enumerate(layer["tokens_by_experts"])) == pytest.approx(
            mean, abs=1e-3
        )
        assert layer["most_experts"][0]["experts"] > layer["fewest_experts"][0]["experts"]
        assert len(set(map(len, routes))) > 1 and all(expert >= 0 for route in routes for expert in route)


def test_a_large_model_gets_fewer_tokens_and_says_what_its_knock_outs_miss(
    trained, analyze, small_corpus, monkeypatch, capsys
):
    monkeypatch.setattr(effort, "LARGE_MODEL", 0)
    monkeypatch.setattr(effort, "FOR_LARGE", effort.Effort(320, 64, 32, 100))
    found = analyze(trained, "--sources", str(small_corpus))
    assert (found["val_tokens"], found["intervention_tokens"]) == (320, 64)
    assert found["val_loss"] != found["interventions"]["learned"]
    assert (found["knockouts"]["tokens"], found["knockouts"]["measured"]) == (32, 3)
    assert "the budget covered 3 of" in (trained / "analysis.html").read_text()
    asked = analyze(trained, "--knockout_tokens=32")["knockouts"]
    assert asked["measured"] == asked["chosen"] > 3
    run(["analyze", str(trained), "--knockout_tokens=2", "--context_length=2"])
    assert "knock-outs: too noisy to read" in capsys.readouterr().out


def test_a_budget_is_shared_among_all_experts_where_it_can_be(trained, analyze):
    found = analyze(trained, "--knockout_budget=300")["knockouts"]
    assert found["tokens"] == 32 and found["measured"] == found["chosen"]


def test_it_scores_answers_alone_and_masks_documents_as_the_run_does(fit_small, analyze, tmp_path):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"q": f"{n}*3=", "a": f"{3 * n}."}) + "\n" for n in range(400)))
    flags = [
        "--data.prompt='{q}'",
        "--data.text_field=a",
        "--data.loss_on=answers",
        "--data.document_mask=true",
    ]
    folder = fit_small("run", f"--data.source={pairs}", "--model.arch.init_std=0.5", *flags)
    found = analyze(folder, "--knockout_tokens=1000", "--knockout_budget=1000")
    assert found["val_loss"] == pytest.approx(summary(folder)["val_loss"], abs=1e-5)
    scored = summary(folder)["val_tokens"]
    assert found["val_tokens"] == found["intervention_tokens"] == found["knockouts"]["tokens"] == scored
    assert (
        found["routed_tokens"] > scored
        and f"{scored} scored tokens" in (folder / "analysis.html").read_text()
    )
