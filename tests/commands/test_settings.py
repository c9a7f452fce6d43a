import pytest
import yaml

from moe_lightning import UserError
from moe_lightning.cli import run
from moe_lightning.errors import SetupWarning
from moe_lightning.training.fitting.setup import RunSetup
from tests.readers import summary


def config(tmp_path, text, name="config.yml"):
    (tmp_path / name).write_bytes(text.encode())
    return f"--config={tmp_path / name}"


def test_a_config_saved_on_windows_with_1e_3_gives_a_float(tmp_path):
    settings = RunSetup.from_argv([config(tmp_path, "\ufeffmodel:\r\n  optim: {lr: 1e-3}\r\n")])
    assert settings.config.model.optim.lr == 0.001
    assert list(settings.config.model.balancers) == ["load"]


def test_a_key_given_twice_is_refused_but_one_that_overrides_an_anchor_is_not(tmp_path):
    with pytest.raises(UserError, match="'optim' twice, in lines 2 and 4"):
        RunSetup.from_argv([config(tmp_path, "model:\n  optim: {lr: 0.1}\n  arch: {}\n  optim: {}\n")])
    merged = config(tmp_path, "model:\n  optim: {<<: &shared {lr: 0.1}, lr: 0.2}\n")
    assert RunSetup.from_argv([merged]).config.model.optim.lr == 0.2


def test_balancers_merge_by_name_across_files_and_flags(tmp_path):
    second = config(tmp_path, "model: {balancers: {z: {class_path: ZLoss}}}")
    flags = [
        "--model.balancers.usage.weight=1e-1",
        "--model.balancers.entropy=null",
        "--model.balancers.b=SignBias",
    ]
    assert RunSetup.from_argv(["--config=wide_top2", second, *flags]).config.model.balancers == {
        "usage": {"class_path": "UsageMSE", "init_args": {"weight": 0.1}},
        "z": {"class_path": "ZLoss", "init_args": {"weight": 0.001}},
        "b": {"class_path": "SignBias", "init_args": {"rate": 0.001}},
    }


@pytest.mark.parametrize(
    "flags, d_ff", [(["--model.arch.moe.d_expert=100"], 200), (["--model.arch.d_ff=70"], 70)]
)
def test_moe_null_gives_the_twin_unless_a_flag_sets_the_width(flags, d_ff):
    settings = RunSetup.from_argv(["--config=tiny_top2", *flags, "--model.arch.moe=null"])
    module = settings.build_module(settings.config.arch)
    assert (module.arch.moe, module.arch.d_ff, module.balancers) == (None, d_ff, {})


def test_the_printed_config_is_complete_and_reads_back(tmp_path, capsys):
    flags = ["--config=tied_moe", "--model.arch.moe.router.class_path=HashRouter"]
    with pytest.raises(SystemExit):
        RunSetup.from_argv([*flags, "--print_config"])
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["model"]["arch"]["moe"]["router"]["score"] == "softmax"
    assert (
        RunSetup.from_argv([config(tmp_path, printed)]).config.to_dict()
        == RunSetup.from_argv(flags).config.to_dict()
    )


def test_help_lists_the_nested_settings(capsys):
    with pytest.raises(SystemExit):
        RunSetup.from_argv(["--help"])
    text = capsys.readouterr().out
    for key in (
        "model.arch.moe.router.score",
        "model.optim.lr",
        "data.source",
        "checkpoint.every_n_train_steps",
    ):
        assert f"--{key}" in text


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--model.arch.n_heads=3", "n_heads"),
        ("--model.arch.moe.top_k=5", "top_k"),
        ("--model.arch.d_modle=8", "d_modle"),
        ("--model.arch.d_model=wide", "d_model"),
        ("--model.optim.lr=0", "lr"),
        ("--trainer.max_stepz=8", "max_stepz. Did you mean --trainer.max_steps"),
        ("--lr=0.1", "Did you mean --model.optim.lr"),
        ("--zzz", "--help lists"),
        ("--model.optim.betas=0.9", "a list of values in brackets"),
        ("--trainer.max_epochs=1", "max_steps"),
        ("--trainer.devices=0", "devices"),
        ("--model.backend=fastest", "backend"),
        ("--model.balancers.load.wieght=1", "wieght"),
        ("--model.balancers.load=Swich", "SwitchLoss"),
        ("--model.balancers.lod.weight=1", "lod"),
        ("--model.arch.moe=null --model.arch.moe.top_k=2", "moe=null"),
        ("--model.arch.vocab_size=5", "vocab_size"),
        ("--model.arch.context_length=100000", "context"),
        ("--data.source=missing.txt", "missing.txt"),
        ("--config=quikstart", "quickstart.* a study"),
        ("--config=balancers", "compare --config balancers"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name_before_training(fit_small, tmp_path, flags, named):
    with pytest.raises(UserError, match=named) as error:
        fit_small("run", *flags.split())
    assert len(str(error.value)) < 400
    assert not (tmp_path / "run").exists()


def test_a_configs_vocabulary_grows_for_other_data(small_flags, tmp_path):
    with pytest.warns(SetupWarning, match="grows"):
        run(
            [
                "fit",
                config(tmp_path, "model: {arch: {vocab_size: 5}}"),
                *small_flags,
                f"--run_dir={tmp_path / 'run'}",
            ]
        )
    assert summary(tmp_path / "run")["vocab_size"] == 34


@pytest.mark.parametrize("text", ["###", "---", "{a}: {b}", "007", " ", ""])
def test_text_that_yaml_would_misread_stays_text(text):
    settings = RunSetup.from_argv([f"--data.separator={text}"])
    assert settings.datamodule.separator == settings.config.data.separator == text


def test_a_mixs_paths_are_found_beside_their_config(tmp_path):
    (tmp_path / "a.txt").touch()
    settings = RunSetup.from_argv([config(tmp_path, "data: {source: {a.txt: 3, python-stdlib: 1}}")])
    paths = [entry.source.paths for entry in settings.datamodule.weighted_sources()]
    assert paths == [(str(tmp_path / "a.txt"),), ("python-stdlib",)]


def test_dotted_keys_act_at_any_depth(tmp_path):
    text = "model: {arch.moe.num_experts: 64, optim.lr: 0.5, balancers: {z: ZLoss, z.weight: 0.25}}"
    settings = RunSetup.from_argv([config(tmp_path, text), "--model.arch={moe.top_k: 4}"])
    assert (
        settings.config.arch.moe.num_experts,
        settings.config.arch.moe.top_k,
        settings.config.model.optim.lr,
    ) == (64, 4, 0.5)
    assert settings.config.model.balancers["z"]["init_args"] == {"weight": 0.25}
    with pytest.raises(UserError, match="twice"):
        RunSetup.from_argv([config(tmp_path, "model: {optim.lr: 0.5, optim: {lr: 0.1}}")])


@pytest.mark.parametrize("text", ["", "# nothing\n", "{}"])
def test_an_empty_config_is_refused(tmp_path, text):
    with pytest.raises(UserError, match="holds no settings"):
        RunSetup.from_argv([config(tmp_path, text)])


def test_skip_default_prints_only_what_differs(capsys):
    with pytest.raises(SystemExit):
        RunSetup.from_argv(
            ["--model.arch.moe.top_k=1", "--trainer.max_steps=7", "--print_config=skip_default"]
        )
    differs = {"model": {"arch": {"moe": {"top_k": 1}}}, "trainer": {"max_steps": 7}}
    assert yaml.safe_load(capsys.readouterr().out) == differs


def test_every_verb_drops_a_hub_data_sets_subset_with_its_source(small_corpus, capsys):
    run(["prepare", "--config=wikitext", f"--data.source={small_corpus}", "--data.tokenizer=byte", "--json"])
    assert yaml.safe_load(capsys.readouterr().out)["documents"] == 1


def test_a_tokenizer_that_init_from_would_replace_is_refused(fit_small):
    start = f"--init_from={fit_small('first')}"
    with pytest.raises(UserError, match=r"--data\.tokenizer cannot apply"):
        fit_small("second", start, "--data.tokenizer=byte")
    assert summary(fit_small("second", start, "--data.tokenizer=char"))["steps"] == 4


@pytest.mark.filterwarnings("ignore:my router")
def test_a_new_argument_of_the_router_is_refused_on_continuing(fit_small):
    router = "--model.arch.moe.router.class_path=tests.own.Talkative"
    fit_small("run", router)
    with pytest.raises(UserError, match=r"router\.init_args\.width was null"):
        fit_small("run", router, "--model.arch.moe.router.init_args.width=2", "--trainer.max_steps=5")
