"""`compare --runs`, on runs that `fit` made."""

import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

from moe_lightning import cli
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.runs.folder import RunFolder
from moe_lightning.study.judging.existing import open_existing
from moe_lightning.study.judging.gathering import gather
from moe_lightning.study.reporting.sections import reproduction_section
from moe_lightning.study.reporting.verdict import verdict_section
from tests.readers import contents, summary
from tests.release.reading import printed

DENSE = "--model.arch.moe=null"
RUNS = {
    **{f"moe-{seed}": [f"--seed_everything={seed}"] for seed in (0, 1, 2)},
    **{f"dense-{seed}": [f"--seed_everything={seed}", DENSE] for seed in (0, 1)},
    "elsewhere": ["--data.val_fraction=0.2"],
    "subwords": ["--data.tokenizer=bpe", "--data.bpe_vocab_size=270", "--model.arch.context_length=8"],
}


@pytest.fixture(scope="module")
def trained(small_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("existing")
    for name, flags in RUNS.items():
        cli.run(["fit", *small_flags, *flags, "--trainer.logger=false", f"--run_dir={folder / name}"])
    return folder


@pytest.fixture(autouse=True)
def here(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def losses(*names):
    return [summary(Path(name))["val_loss"] for name in names]


def judge(*words):
    return json.loads(printed("compare", "--runs", *words, "--json"))


def results_of(*words, baseline=None):
    """Without the report, which takes seconds to draw."""
    return gather(open_existing(words, None, baseline), "compare")


def verdict_of(results):
    verdict = verdict_section(results)
    return " ".join([verdict.lead, *verdict.statements, *verdict.points])


def change(run, **figures):
    Path(run, "summary.json").write_text(json.dumps(summary(Path(run)) | figures))


def test_runs_with_the_same_seeds_are_paired_and_left_as_they_are():
    before = contents(Path("moe-0"))
    found = judge("dense=dense-*", "moe=moe-[10]")
    expected = stats.ttest_rel(losses("moe-0", "moe-1"), losses("dense-0", "dense-1")).confidence_interval()
    assert found["baseline"] == "dense"
    assert found["arms"]["moe"]["difference"]["interval"] == pytest.approx(list(expected))
    assert Path(found["report"]).with_name("runs.csv").read_text().count("\n") == 1 + 4
    assert contents(Path("moe-0")) == before


def test_a_groups_size_is_the_mean_of_its_runs():
    for seed, active in enumerate((1000, 2000, 6000)):
        change(f"moe-{seed}", active_parameters=active, flops_per_token=6 * active)
    arm = judge("dense=dense-*", "moe=moe-*")["arms"]["moe"]
    assert (arm["active_parameters"], arm["flops_per_token"]) == (3000, 18_000)


def test_runs_with_other_seeds_get_welchs_interval():
    found = judge("dense=dense-*", "--runs", "moe=moe-*")
    expected = stats.ttest_ind(
        losses("moe-0", "moe-1", "moe-2"), losses("dense-0", "dense-1"), equal_var=False
    )
    assert found["arms"]["moe"]["difference"]["interval"] == pytest.approx(
        list(expected.confidence_interval())
    )
    assert ", unpaired)" in Path(found["report"]).read_text()


def test_runs_scored_on_other_tokens_are_refused():
    assert summary(Path("elsewhere"))["val_tokens"] == summary(Path("dense-0"))["val_tokens"]
    with pytest.raises(UserError, match="do not compare, because they are scored on other held-out text"):
        judge("dense=dense-*", "other=elsewhere")


def test_runs_of_two_tokenizers_are_scored_anew_on_one_text_in_bits_per_byte():
    before = contents(Path("subwords"))
    found = results_of("dense-0", "subwords")
    val_bytes = 4 * RunFolder("dense-0").read_record().config.data.val_tokens
    flags = "--data.val_tokens=null", f"--data.val_bytes={val_bytes}", "--json"
    expected = json.loads(printed("validate", "subwords/checkpoints/last.ckpt", *flags))["val_bits_per_byte"]
    assert (found.unit, found.scored_anew) == ("bits per byte", True)
    assert found.arms["subwords"].val_losses == [pytest.approx(expected)]
    assert "the tokenizer (bpe of 270 against char" in verdict_of(found)
    assert contents(Path("subwords")) == before

    change("subwords", val_loss=1.0)
    with pytest.raises(UserError, match=r"reported 1\.0000, so it cannot be scored anew"):
        judge("dense-0", "subwords")


def test_a_pattern_groups_seeds_by_itself_and_passes_over_what_is_no_run():
    Path("runs/notes").mkdir(parents=True)
    for number, name in enumerate(["moe-0", "dense-1", "moe-1", "dense-0", "moe-0"]):
        shutil.copytree(name, f"runs/tiny-{number}")
    with pytest.warns(SetupWarning, match="tiny-4 repeats"):
        found = results_of("runs/*")
    shutil.rmtree("runs/tiny-4")
    runs = {name: [Path(run).name for run in arm.runs] for name, arm in found.arms.items()}
    assert runs == {"dense": ["tiny-3", "tiny-1"], "moe": ["tiny-0", "tiny-2"]} and found.baseline == "dense"
    assert results_of("runs/*", baseline="moe").baseline == "moe"
    Path("runs/tiny-2/summary.json").unlink()
    with pytest.raises(UserError, match=r"tiny-2 has not finished\. If it diverged"):
        judge("runs/*")


def test_the_report_says_which_runs_and_seeds_each_group_has(monkeypatch):
    monkeypatch.setattr("moe_lightning.study.judging.grouping.short_labels", lambda _: ["too long" * 10] * 3)
    for number, name in enumerate(["dense-0", "moe-1", "moe-2", "subwords"]):
        shutil.copytree(name, f"runs/tiny-{number}")
    found = results_of("runs/*")
    assert reproduction_section(found).points[:2] == [
        "tiny-0 is runs/tiny-0, with seeds [0]",
        "tiny-1 (2 runs) is runs/tiny-1 and runs/tiny-2, with seeds [1, 2]",
    ]
    assert "tiny-1 (2 runs) and tiny-3 have no verdict from one seed" in verdict_of(found)


def test_the_verdict_says_that_a_group_trained_on_other_text_and_that_it_leaked():
    file = Path("moe-0/record.json")
    record = json.loads(file.read_text())
    record["config"]["data"]["source"] = "/data/stories.jsonl"
    record["training"]["data_sha256"] = "other"
    record["scoring"]["val_overlap"] = 0.4
    file.write_text(json.dumps(record))
    verdict = verdict_of(results_of("dense=dense-0", "moe=moe-0"))
    assert "the training text (stories.jsonl against" in verdict
    assert "40.0% of the validation text is also trained on by moe" in verdict


def test_a_report_on_existing_runs_can_be_written_again():
    first = judge("dense=dense-*", "moe=moe-*", "--run_dir=judged")
    assert judge("dense=dense-*", "moe=moe-*", "--run_dir=judged") == first


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dense=dense-*"], "two or more"),
        (["moe-*"], "two or more"),
        (["dense-*", "moe-*", "--baseline=x"], "one of the groups: 'dense', 'moe'"),
        (["dense=dense-*", "moe=nothing-*"], "matches no folder"),
        (["dense=dense-*", "moe=moe-0/*"], "is not a run"),
        (["dense=dense-*", "again=dense-1"], "is in both dense and again"),
        (["dense=dense-0", "mixed=*-[1]"], "both have seed 1"),
        (["dense=dense-0", "mixed=[dm]*[2]", "--seeds=[0]"], "trains nothing"),
        (["dense=dense-*", "moe=moe-*", "--run_dir=moe-0"], "holds other results"),
    ],
)
def test_faulty_groups_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        judge(*words)


def test_a_group_of_unlike_or_unfinished_runs_is_refused():
    Path("dense-1").rename("moe-3"), shutil.rmtree("moe-1")
    with pytest.raises(UserError, match=r"differ only in their seeds.*model\.arch\.moe"):
        judge("dense=dense-0", "moe=moe-*")
    change("moe-2", steps=3)
    with pytest.raises(UserError, match="moe-2 stopped at step 3 of 4"):
        judge("dense=dense-0", "moe=moe-[02]")
    Path("moe-2/summary.json").unlink()
    with pytest.raises(UserError, match="moe-2 has not finished"):
        judge("dense=dense-0", "moe=moe-[02]")
