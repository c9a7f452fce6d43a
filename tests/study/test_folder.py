"""The same command finds its study's folder again, and no other command does."""

import json
import shutil
from pathlib import Path

import pytest
from scipy.stats import qmc

from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.runs import migrate, record
from moe_lightning.runs.record import RunRecord
from moe_lightning.study.running import manifest
from moe_lightning.study.running.folder import StudyFolder, open_study
from tests.study.test_definition import resolver

VERSION_1 = Path(__file__).with_name("version_1")
SEARCH = {"trials": 2, "model.optim.lr": {"min": 0.001, "max": 0.1, "log": True}}


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begin(config, *flags):
    study, folder = open_study(resolver("--config", config, *flags), "compare")
    with folder.claimed(study):
        return study, folder.path


def folder_of(config, *flags):
    return begin(config, *flags)[1]


def test_the_folder_follows_the_settings_and_the_text_but_not_the_seeds_or_the_spelling(
    base_config, write_study
):
    config = write_study({"a": {}, "b": {}})
    text = base_config.with_name("text.txt")
    first = folder_of(config)
    assert folder_of(config, "--seeds=[0,1,2,3]", "--trainer.max_steps=16") == first
    assert folder_of(config, f"--data.source={shutil.copy(text, 'copy.txt')}") == first

    Path("copy.txt").write_text(text.read_text()[::-1])
    flags = ["--trainer.max_steps=17", "--model.backend=reference", "--data.source=copy.txt"]
    assert len({first, *(folder_of(config, flag) for flag in flags)}) == 4


def test_a_study_keeps_the_defaults_that_it_began_with(base_config):
    folder = folder_of(base_config)
    stored = json.loads((folder / "study.json").read_text())
    for arm in stored["arms"].values():  # as other releases of Lightning and of ours would have written it
        config = arm["record"]["config"]
        del config["trainer"]["detect_anomaly"]
        config["trainer"]["removed_since"] = 1
        config["model"]["optim"]["weight_decay"] = 0.05
    (folder / "study.json").write_text(json.dumps(stored))

    study, found = begin(base_config)
    assert found == folder
    assert [arm.config.model.optim.weight_decay for arm in study.arms] == [0.05] * 3
    assert study.arms[2].matched_total == study.arms[0].size.total_parameters
    assert folder_of(base_config, "--model.optim.weight_decay=0.1") != folder


@pytest.fixture
def kept_mask(monkeypatch):
    """data.document_mask is a kept setting, whether or not it is declared as one."""
    for module in (record, manifest):
        monkeypatch.setattr(module, "KEPT_SETTINGS", ("data.document_mask",))


def rewrite_arms(folder, **changes):
    stored = json.loads((folder / "study.json").read_text())
    for arm in stored["arms"].values():
        arm.update(changes)
    (folder / "study.json").write_text(json.dumps(stored))


def test_an_old_study_and_an_arm_that_is_added_to_it_keep_its_kept_settings(kept_mask, write_study):
    config = write_study({"a": {}, "b": {}})
    folder = folder_of(config, "--data.document_mask=true")
    rewrite_arms(folder, given=None, chosen=[])  # as if that had been the default

    study, found = begin(config)
    assert (found, [arm.config.data.document_mask for arm in study.arms]) == (folder, [True] * 2)
    study, _ = begin(write_study({"a": {}, "b": {}, "c": {}}), "--run_dir", folder)
    assert [arm.config.data.document_mask for arm in study.arms] == [True] * 3
    assert folder_of(config, "--data.document_mask=false") != folder


def test_a_kept_setting_that_the_user_chose_does_not_pass_to_a_command_without_it(kept_mask, base_config):
    assert folder_of(base_config, "--data.document_mask=true") != folder_of(base_config)


def test_the_migration_tells_what_the_user_of_an_old_study_chose():
    stored = json.loads((VERSION_1 / "study.json").read_text())
    stored["arms"]["moe"]["trainer"]["precision"] = "bf16-mixed"
    arms = migrate.study_manifest(stored, VERSION_1)["arms"]
    assert (arms["moe"]["chosen"], arms["dense"]["chosen"]) == (["trainer.precision"], [])


def test_a_study_keeps_the_trials_that_it_drew(write_study, monkeypatch):
    def rates(study):
        return [trial.arm.rate for trial in study.arms[0].trials]

    config = write_study({"a": {}, "b": {}}, search=SEARCH)
    first, folder = begin(config)
    sobol = qmc.Sobol
    monkeypatch.setattr(qmc, "Sobol", lambda dimensions, seed: sobol(dimensions, seed=seed + 1))
    assert rates(begin(config, "--run_dir=elsewhere")[0]) != rates(first)
    again, found = begin(config)
    assert (rates(again), found) == (rates(first), folder)

    with pytest.raises(UserError, match="search is not the same"):
        begin(write_study({"a": {}, "b": {}}, search=SEARCH | {"trials": 1}), "--run_dir", folder)


def test_a_folder_with_other_results_is_left_alone(base_config):
    Path("results.md").write_text("mine")
    with pytest.raises(UserError, match="something other than a study"):
        begin(base_config, "--run_dir=.")
    assert Path("results.md").read_text() == "mine"


def test_a_study_that_took_its_times_from_whole_runs_keeps_its_runs_and_its_report(base_config):
    folder = shutil.copytree(VERSION_1, Path("runs/compare-base-0123abcd"))
    (folder / "budgets/steps-32/seed-0").mkdir(parents=True)
    with pytest.raises(UserError, match=r"in arm moe, model\.arch\.d_ff was 32"):
        begin(base_config, "--run_dir", folder)

    with pytest.warns(SetupWarning, match="took its times from whole runs"):
        assert folder_of(base_config, "--model.arch.d_ff=32") == folder
    assert (folder / "budgets/dense/steps-32/seed-0").is_dir()
    assert (folder / "release-0.1.0/results.json").read_bytes() == (VERSION_1 / "results.json").read_bytes()
    assert json.loads((folder / "study.json").read_text())["machines"][0]["moe_lightning"] == "0.1.0"


def test_a_study_keeps_the_precision_of_the_machine_on_which_it_began(base_config):
    study, folder = begin(base_config)
    assert {arm.config.trainer.precision for arm in study.arms} == {"32-true"}
    stored = (folder / "study.json").read_text()
    (folder / "study.json").write_text(stored.replace("32-true", "bf16-mixed"))  # as on a newer card
    study, found = begin(base_config)
    assert (found, {arm.config.trainer.precision for arm in study.arms}) == (folder, {"bf16-mixed"})


def test_a_manifest_of_version_3_opens():
    manifest = StudyFolder(VERSION_1.with_name("version_3")).read_manifest()
    assert manifest.baseline == "dense"
    widths = {name: RunRecord.from_dict(arm.record).config.arch.d_ff for name, arm in manifest.arms.items()}
    assert widths == {"moe": 8, "dense": 8, "dense_total": 17}
