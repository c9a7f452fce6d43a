"""`analyze` of transformers' models, against those models called directly."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from moe_lightning import UserError
from moe_lightning.cli import run
from moe_lightning.devices import cards
from moe_lightning.devices.memory import Limit
from moe_lightning.errors import SetupWarning
from moe_lightning.pretrained import files as pretrained_files
from moe_lightning.pretrained import loader
from tests.analysis.families import FAMILIES, build, save

TEXT = "def main(argv):\n    return 2 * 21"
IDS = torch.tensor([*TEXT.encode(), 256])  # and the end of the text
QUICK = ["--sources", "text.txt", "--context_length=20", "--knockout_tokens=40", "--knockout_budget=66"]
LEFT_OUT = {
    "phimoe": {"router_logits", "top_k"},
    "longcat_flash": {"router_logits"},
    "gemma4_text": {"router_logits", "top_k"},
}


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)


@torch.no_grad()
def plain_loss(model):
    """Of each window alone, so with no padding."""
    pairs = zip(IDS[:-1].split(20), IDS[1:].split(20), strict=True)
    nats = sum(
        F.cross_entropy(model(x[None], use_cache=False).logits[0].float(), y, reduction="sum")
        for x, y in pairs
    )
    return pytest.approx(float(nats) / (len(IDS) - 1), abs=1e-4)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_own_loss_and_routes_and_obeys_the_hook(family, analyze, tmp_path):
    model = build(family)
    found = analyze(save(model, tmp_path / "model"), *QUICK, "--text", TEXT[:20])
    losses, knockouts = found["interventions"], found["knockouts"]
    assert (found["family"], found["num_experts"], found["val_tokens"]) == (family, 6, 33)
    assert losses["learned"] == plain_loss(model)
    assert len(set(losses.values())) == len(losses) >= 3

    stacks = {name: module for name, module in model.named_modules() if name.endswith(".experts")}
    assert all(f".{each['layer']}." in name for each, name in zip(found["layers"], stacks, strict=True))
    last, seen = list(stacks.values())[-1], []
    with last.register_forward_pre_hook(lambda _, args: seen.extend(args)), torch.no_grad():
        model(IDS[None, :20], use_cache=False)
    routes = [set(experts[weights != 0].tolist()) for experts, weights in zip(*seen[1:], strict=True)]
    assert list(map(set, found["texts"][0]["experts"][-1])) == routes

    expert = next(e for e, rise in enumerate(knockouts["increase"][-1]) if rise is not None)
    for name, weight in last.named_parameters():
        if name.startswith("down_proj"):
            weight.data[expert] = 0
    assert knockouts["val_loss"] + knockouts["increase"][-1][expert] == plain_loss(model)

    assert found["left_out"].keys() == LEFT_OUT.get(family, set())
    assert (found["layers"][0]["router_entropy"] is None) == ("router_logits" in found["left_out"])
    page = Path("analysis-model.html").read_text()
    assert page.count("Left out: ") == len(found["left_out"])


def test_another_top_k_is_the_model_built_with_it_and_stays_within_a_group(analyze, tmp_path):
    losses = analyze(save(build("deepseek_v3"), tmp_path / "model"), *QUICK)["interventions"]
    assert list(losses)[4:] == ["top_1", "top_3"]
    assert losses["top_3"] == plain_loss(build("deepseek_v3", num_experts_per_tok=3))


def numbers(value):
    if isinstance(value, dict | list):
        return [n for each in (value.values() if isinstance(value, dict) else value) for n in numbers(each)]
    return [value]


@pytest.mark.parametrize("family", ["granitemoe", "olmoe", "glm4_moe"])
def test_an_imported_model_gives_the_same_figures(family, analyze, small_corpus, tmp_path):
    folder = save(build(family), tmp_path / "model")
    run(["import", str(folder), "imported"])
    flags = ["--sources", "text.txt", str(small_corpus), "--data.val_tokens=1100", "--knockout_tokens=1"]
    theirs, ours = (analyze(model, *flags) for model in (folder, "imported"))
    assert theirs["context_length"] == 512
    for key in theirs.keys() - {"run", "report", "family", "router", "findings"}:
        assert numbers(theirs[key]) == pytest.approx(numbers(ours[key]), abs=1.1e-3), key
    assert theirs["interventions"] == pytest.approx(ours["interventions"], abs=1e-5)
    assert theirs["findings"].keys() == ours["findings"].keys()


def test_a_diagnosis_names_no_setting_of_ours(analyze, small_corpus, tmp_path):
    model = build("gpt_oss")
    model.model.layers[1].mlp.router.bias.data[0] = -20
    flags = [f"--data.source={small_corpus}", "--data.val_tokens=200", "--knockout_tokens=0"]
    message = analyze(save(model, tmp_path / "model"), *flags)["findings"]["dead_experts"]
    assert "layer 1" in message and "--" not in message


@pytest.mark.parametrize(
    ("stored", "instructions", "memory", "flags", "used"),
    [
        (torch.bfloat16, True, 2**30, [], "bfloat16"),
        (torch.bfloat16, False, 2**30, [], "float32"),
        (torch.bfloat16, False, 2**17, [], "bfloat16"),
        (torch.float16, True, 2**30, [], "float32"),
        (torch.bfloat16, True, 2**30, ["--precision=float32"], "float32"),
    ],
)
def test_precision_is_the_stored_one_unless_float32_is_faster_and_fits(
    stored, instructions, memory, flags, used, analyze, tmp_path, monkeypatch
):
    folder = save(build("granitemoe").to(stored), tmp_path / "model")
    monkeypatch.setattr(cards, "bfloat16_unit", lambda: "avx512" if instructions else None)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(loader, "memory_limit", lambda _: Limit(memory, "the test has"))
    found = analyze(folder, *QUICK, *flags)
    assert found["precision"] == used and not found["left_out"]
    model = type(build("granitemoe")).from_pretrained(
        folder, dtype=getattr(torch, used), experts_implementation="eager"
    )
    assert found["val_loss"] == pytest.approx(
        plain_loss(model).expected, abs=1e-4 if used == "float32" else 2e-2
    )


def test_gpt_oss_as_it_is_published_is_unpacked(analyze, tmp_path):
    model = build("gpt_oss").bfloat16()
    folder = save(model, tmp_path / "model")
    tensors, magnitudes = load_file(folder / "model.safetensors"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in model.named_parameters():
        if name.endswith("_proj") and ".experts." in name:  # MXFP4: 32 codes of 4 bits share a scale
            codes = torch.randint(16, weight.mT.shape, dtype=torch.uint8)
            weight.data = (torch.cat([magnitudes, -magnitudes])[codes.long()] / 16).mT.contiguous()
            del tensors[name]
            tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4)[:, :, None]
            tensors[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    expected = plain_loss(model.float()).expected
    for precision, tolerance in (("float32", 1e-3), ("bfloat16", 0.05)):
        found = analyze(folder, *QUICK, f"--precision={precision}")
        assert found["val_loss"] == pytest.approx(expected, abs=tolerance)


def test_code_that_comes_with_a_model_is_never_run(analyze, tmp_path):
    model = build("granitemoe")
    folder = save(model, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Own")
    edit_config(folder, auto_map=own, attn_implementation="./own", experts_implementation="./own")
    assert analyze(folder, *QUICK)["val_loss"] == plain_loss(model)
    edit_config(folder, model_type="own")
    with pytest.raises(UserError, match="is never run"):
        analyze(folder, *QUICK)
    assert not (tmp_path / "ran").exists()


def test_a_hub_name_is_fetched_and_its_weights_last(analyze, tmp_path, monkeypatch):
    folder, fetched = save(build("olmoe"), tmp_path / "hub"), []

    def download(repository, name):
        fetched.append((repository, name))
        if not (folder / name).exists():
            raise pretrained_files.errors.LocalEntryNotFoundError(name)
        return folder / name

    monkeypatch.setattr(pretrained_files, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"missing\.txt"):
        analyze("lab/moe-1.5b", "--sources", "missing.txt")
    with monkeypatch.context() as small, pytest.raises(UserError, match="in float32, needs at least"):
        small.setattr("moe_lightning.devices.memory.memory_limit", lambda *_: Limit(1, "the test has"))
        analyze("lab/moe-1.5b", *QUICK)
    assert ("lab/moe-1.5b", "model.safetensors") not in fetched
    assert analyze("lab/moe-1.5b", *QUICK)["report"] == str(tmp_path / "analysis-moe-1.5b.html")
    with pytest.raises(UserError, match="no run folder"):
        analyze("hub/mistyped", *QUICK)


def test_a_missing_weight_is_refused_and_a_spare_one_is_named(analyze, tmp_path):
    folder = save(build("olmoe"), tmp_path / "model")
    edit_config(folder, num_hidden_layers=3)
    with pytest.raises(UserError, match="lacks the weight"):
        analyze(folder, *QUICK)
    edit_config(folder, num_hidden_layers=1)
    with pytest.warns(SetupWarning, match="no place in its config"):
        analyze(folder, *QUICK)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({}, [], "--sources"),
        ({}, [*QUICK, "--context_length=1025"], "at most 1024"),
        ({}, [*QUICK, "--data.tokenizer=byte"], "it is --tokenizer"),
        ({}, [*QUICK, "--data.document_mask=true"], "runs only"),
        ({}, [*QUICK, "--allow=own"], "Leave out --allow"),
        ({}, [*QUICK, "--device=nowhere"], "cannot use the device"),
        ({"model_type": "llama"}, QUICK, "it is dense"),
        ({"model_type": "llama4_text"}, QUICK, "way of their own"),
        ({"model_type": "vit"}, QUICK, "not a causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, QUICK, "quantised with awq"),
        ({"hidden_act": "none such"}, QUICK, "cannot build"),
    ],
)
def test_a_mistake_is_named(config, flags, message, analyze, tmp_path):
    folder = save(build("olmoe"), tmp_path / "model")
    edit_config(folder, **config)
    with pytest.raises(UserError, match=message):
        analyze(folder, *flags)


def test_the_device_gives_the_cpus_figures(analyze, on_device, tmp_path):
    folder = save(build("deepseek_v3"), tmp_path / "model")
    outcome = on_device("analyze", folder, *QUICK, "--json", "--device=pretend")
    found = json.loads(outcome.out)
    assert "analysis/transformers_model.py:token_losses" in outcome.waits
    for key, expected in analyze(folder, *QUICK, "--device=cpu").items():
        assert numbers(found[key]) == pytest.approx(numbers(expected), abs=1.1e-3), key
