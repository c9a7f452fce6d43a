import json
import types

import pytest
import torch
import yaml
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from moe_lightning import UserError, cli, load
from moe_lightning.convert.exporting import to_transformers
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer
from moe_lightning.errors import SetupWarning
from moe_lightning.pretrained import files as pretrained_files

MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
EXACT = [
    ("granite", {**MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    ("granitemoe", {**MULTIPLIERS, "attention_multiplier": 0.1, "tie_word_embeddings": True}),
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 16}),
    ("qwen3", {"head_dim": 16, "rms_norm_eps": 0.1, "rope_theta": 50.0, "attention_dropout": 0.5}),
    ("qwen3", {"head_dim": 8, "use_sliding_window": True, "sliding_window": 4}),  # from layer 28 on
    ("mixtral", {}),
    ("mixtral", {"num_experts_per_tok": 1, "sliding_window": 512}),
    ("olmoe", {}),
    ("olmoe", {"norm_topk_prob": True, "attention_bias": True}),
    ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 16, "mlp_only_layers": [0]}),
    ("qwen3_moe", {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    ("glm4_moe", {}),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True, "head_dim": 16, "norm_topk_prob": False}),
    ("glm4_moe", {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}),
]

REFUSED = [
    ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling, of type linear"),
    ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}, "yarn"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
    ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
    ("llama", {"is_causal": False}, "is_causal"),
    ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
    ("mixtral", {"sliding_window": 4096}, "sliding_window=4096"),
    ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_window=4096"),
    ("qwen3_moe", {"use_sliding_window": True}, "sliding_window=4096"),
    ("qwen3_moe", {"mlp_only_layers": [5]}, "mlp_only_layers"),
    ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
    ("gpt2", {}, "model_type 'gpt2'. Choose a model of: llama"),
    ("llama", {"hidden_size": "wide"}, "not valid.*hidden_size"),
]


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "model"
    path.mkdir()
    ByteTokenizer().to_backend().save(str(path / "tokenizer.json"))
    return path


def imported(source, tmp_path, *flags):
    cli.run(["import", str(source), str(tmp_path / "run"), *flags])
    return load(tmp_path / "run")[0]


def assert_refused(source, tmp_path, message, *flags):
    with pytest.raises(UserError, match=message):
        imported(source, tmp_path, *flags)
    assert not (tmp_path / "run").exists()


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize(("model_type", "settings"), EXACT)
def test_imported_run_has_their_logits_and_goes_back(model_type, settings, theirs, folder, ids, tmp_path):
    source = theirs(model_type, **settings)
    source.save_pretrained(folder)
    model = imported(folder, tmp_path)
    again = to_transformers(model)
    assert type(again) is type(source)
    for copy in (model, again):
        torch.testing.assert_close(copy(ids).logits, source(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("per_expert", [True, False])
def test_sharded_bfloat16_folder_in_either_expert_layout(per_expert, theirs, folder, ids, tmp_path):
    theirs("mixtral").bfloat16().save_pretrained(
        folder, max_shard_size="60KB", save_original_format=per_expert
    )
    assert len(list(folder.glob("*.safetensors"))) > 2
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(imported(folder, tmp_path)(ids).logits, expected, atol=1e-4, rtol=0)


def test_two_matrices_stay_two_though_the_config_ties_them(theirs, folder, ids, tmp_path):
    theirs("llama").save_pretrained(folder)
    edit_config(folder, tie_word_embeddings=True)
    expected = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(imported(folder, tmp_path)(ids).logits, expected, atol=1e-4, rtol=0)


def test_deepseek_v3_router_chooses_and_weighs_as_in_transformers(ours):
    published = DeepseekV3Config(hidden_size=32)  # 8 of 256 experts, from 4 of 8 groups, scaled by 2.5
    router = {"score": "sigmoid", "scale": 2.5, "groups": 8, "top_groups": 4}
    model = ours(biased=True, n_layers=1, moe={"num_experts": 256, "top_k": 8, "router": router})
    mine, reference = model.moe_layers()[0].router, DeepseekV3TopkRouter(published)
    reference.load_state_dict({"weight": mine.weight, "e_score_correction_bias": mine.selection_bias})
    x = torch.randn(500, 32, generator=torch.Generator().manual_seed(0))

    routing = mine(x, torch.zeros(1, 500, dtype=torch.long), torch.ones(500, dtype=torch.bool))
    _, weights, experts = reference(x)
    assert torch.equal(routing.experts.sort().values, experts.sort().values)
    torch.testing.assert_close(
        routing.weights.gather(1, routing.experts.argsort()), weights.gather(1, experts.argsort())
    )


@pytest.mark.parametrize(("model_type", "settings", "named"), REFUSED)
def test_feature_we_would_ignore_is_refused_before_any_weight(model_type, settings, named, folder, tmp_path):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    assert_refused(folder, tmp_path, named)


def test_sliding_window_is_accepted_within_the_window(theirs, folder, ids, tmp_path):
    source = theirs("mixtral", sliding_window=24, router_jitter_noise=0.1)
    source.save_pretrained(folder)
    assert_refused(folder, tmp_path, "--context_length=24", "--context_length=25")
    with pytest.warns(SetupWarning, match="router_jitter_noise"):
        model = imported(folder, tmp_path, "--context_length=24")
    torch.testing.assert_close(model(ids).logits, source(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 4}, "lacks the weight model.layers.3"),
        ({"num_hidden_layers": 2}, "no place in its config for the weight model.layers.2"),
        ({"intermediate_size": 40}, "wrong shape for the weight model.layers.0.mlp"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(changes, message, theirs, folder, tmp_path):
    theirs("mixtral").save_pretrained(folder)
    edit_config(folder, **changes)
    assert_refused(folder, tmp_path, message)


@pytest.mark.parametrize("gone", ["experts.3.w1.", "experts.7."])
def test_missing_expert_is_refused(gone, theirs, folder, tmp_path):
    theirs("mixtral").save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if gone not in k}, folder / "model.safetensors")
    assert_refused(folder, tmp_path, "whole causal language model")


def test_damaged_missing_and_pickled_files_are_refused(theirs, folder, tmp_path):
    source = theirs("llama")
    source.save_pretrained(folder, max_shard_size="60KB")
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert_refused(folder, tmp_path, "damaged")
    shard.unlink()
    assert_refused(folder, tmp_path, f"has no {shard.name}")
    (folder / "model.safetensors.index.json").unlink()
    torch.save(source.state_dict(), folder / "pytorch_model.bin")
    assert_refused(folder, tmp_path, "has no model.safetensors")
    assert_refused(folder / "config.json", tmp_path, "Name the folder")
    (folder / "config.json").write_text("{")
    assert_refused(folder, tmp_path, "not a JSON object")
    (folder / "config.json").unlink()
    assert_refused(folder, tmp_path, "has no config.json")


def test_folder_without_a_tokenizer_needs_the_flag(theirs, folder, tmp_path):
    theirs("llama", vocab_size=256).save_pretrained(tmp_path / "bare")
    assert_refused(tmp_path / "bare", tmp_path, "has no tokenizer.json. Set --tokenizer")
    assert_refused(tmp_path / "bare", tmp_path, "257 tokens, but the model only 256", f"--tokenizer={folder}")
    assert_refused(tmp_path / "bare", tmp_path, "Set --tokenizer", f"--tokenizer={tmp_path}/none.json")
    imported(tmp_path / "bare", tmp_path, "--tokenizer=byte")
    assert load(tmp_path / "run")[1].encode("ab") == [97, 98]


def test_hub_name_fetches_only_the_files_it_needs(theirs, folder, ids, tmp_path, monkeypatch):
    source, fetched = theirs("olmoe"), set()
    source.save_pretrained(folder, max_shard_size="200KB")
    (folder / "pytorch_model.bin").touch()

    def download(name, file):
        if name != "owner/model" or not (folder / file).exists():
            raise errors.LocalEntryNotFoundError(file)
        fetched.add(file)
        return str(folder / file)

    monkeypatch.setattr(pretrained_files, "hf_hub_download", download)
    assert_refused("owner/typo", tmp_path, "owner/typo is not a folder, and the Hub gave no config.json")
    torch.testing.assert_close(
        imported("owner/model", tmp_path)(ids).logits, source(ids).logits, atol=1e-4, rtol=0
    )
    assert {file.name for file in folder.iterdir()} - fetched == {"pytorch_model.bin"}


def test_config_converts_the_balance_loss_and_shortens_the_context(theirs, folder, tmp_path):
    theirs("mixtral", router_aux_loss_coef=0.02).save_pretrained(folder)
    assert imported(folder, tmp_path).arch.context_length == 512
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert config["init_from"] == str(tmp_path / "run")
    assert config["model"]["arch"]["context_length"] == 256
    assert config["model"]["balancers"]["load"]["init_args"] == {"weight": 0.04}


@pytest.mark.parametrize(("layers", "short"), [(1000, "GiB, and .* GiB. Use a larger"), (1, "GiB free")])
def test_a_model_without_room_is_refused_before_its_weights_are_looked_for(
    layers, short, theirs, folder, tmp_path, monkeypatch
):
    theirs("llama").config.save_pretrained(folder)
    edit_config(folder, intermediate_size=10**7, num_hidden_layers=layers)
    monkeypatch.setattr("shutil.disk_usage", lambda path: types.SimpleNamespace(free=2**30))
    assert_refused(folder, tmp_path, short)


def test_olmoe_gets_its_papers_balance_weight(theirs, folder, tmp_path):
    theirs("olmoe", router_aux_loss_coef=0.01).save_pretrained(folder)
    assert imported(folder, tmp_path).arch.moe.top_k > 1
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert config["model"]["balancers"]["load"]["init_args"] == {"weight": 0.01}
