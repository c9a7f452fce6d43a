import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, pipeline

from moe_lightning import UserError, cli, generate, load
from moe_lightning.convert.exporting import to_transformers
from moe_lightning.convert.importing import from_transformers
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, CharTokenizer, SubwordTokenizer, train_bpe
from moe_lightning.errors import SetupWarning

SIGMOID = {"score": "sigmoid"}
DEEPSEEK = {"score": "sigmoid", "scale": 2.5, "groups": 4, "top_groups": 2}
FOLDED = {"temperature": 0.5, "scale": 1.7, "noise": 1.0}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}

EXACT = [
    ("granite", {"moe": None, **MULTIPLIERS, "attention_scale": "d_model"}),
    ("granitemoe", {**MULTIPLIERS, "attention_multiplier": 0.1, "n_kv_heads": 2, "moe": {"router": FOLDED}}),
    ("llama", {"moe": None}),
    ("llama", {"moe": None, "n_kv_heads": 2, "head_dim": 16, "tie_embeddings": True, "rope_theta": 50}),
    ("llama", {"moe": None, "qkv_bias": True, "ffn_bias": True, "attention_scale": "d_model"}),
    ("qwen3", {"moe": None, "qk_norm": "head", "attention_scale": "d_model", "attention_output_bias": True}),
    ("qwen3", {"moe": None, "qk_norm": "head", "norm_eps": 0.1, "dropout": 0.5}),
    ("olmoe", {"moe": None, "qk_norm": "full"}),
    ("glm4_moe", {"moe": None, "rotary_fraction": 0.5}),
    ("mixtral", {"n_kv_heads": 1, "head_dim": 16}),
    ("mixtral", {"moe": {"router": FOLDED, "capacity_factor": 0.5}}),
    ("mixtral", {"moe": {"top_k": 1, "router": {"renormalize": True}}}),
    ("mixtral", {"moe": {"d_expert": 21}}),  # too odd a width for grouped_mm
    ("mixtral", {"moe": {"router": {"groups": 8, "top_groups": 3}}}),
    ("olmoe", {"qk_norm": "full", "n_kv_heads": 2, "moe": {"router": {"renormalize": False}}}),
    ("olmoe", {"qk_norm": "full", "attention_scale": "d_model", "qkv_bias": True}),
    ("qwen3_moe", {"qk_norm": "head", "tie_embeddings": True}),
    ("qwen3_moe", {"qk_norm": "head", "moe": {"top_k": 1, "dense_layers": 1, "every": 2}}),
    ("glm4_moe", {"qk_norm": "head", "biased": True, "moe": {"router": SIGMOID}}),
    ("glm4_moe", {"qkv_bias": True, "moe": {"router": SIGMOID | FOLDED | {"renormalize": False}}}),
    ("glm4_moe", {"biased": True, "moe": {"shared_experts": 2, "dense_layers": 1, "router": DEEPSEEK}}),
    ("glm4_moe", {"rotary_fraction": 0.5, "moe": {"router": SIGMOID | {"groups": 8, "top_groups": 2}}}),
]

REFUSED = [
    ({**MULTIPLIERS, "qk_norm": "head"}, "Granite MoE.*qk_norm=head"),
    ({"positions": "learned", "norm": "layernorm"}, "positions=learned, norm=layernorm"),
    ({"moe": None, "activation": "gelu", "head_bias": True}, "activation=gelu, head_bias=true"),
    ({"final_norm": False}, "final_norm=false"),
    ({"final_norm_eps": 0.1}, "final_norm_eps=0.1"),
    ({"ffn_bias": True}, "ffn_bias=true"),
    ({"rotary_fraction": 0.5}, "rotary_fraction=0.5"),
    ({"qk_norm": "full", "moe": {"router": SIGMOID}}, "score=sigmoid"),
    ({"qk_norm": "head", "biased": True}, "selection bias"),
    ({"moe": {"router": {"groups": 4, "top_groups": 2}}}, "groups=4"),
    ({"moe": {"top_k": 1}}, "renormalize=false"),
    ({"moe": {"every": 2}}, "every=2"),
    ({"moe": {"dense_layers": 1}}, "dense_layers=1"),
    ({"qk_norm": "head", "moe": {"shared_experts": 1, "router": {"renormalize": False}}}, "shared_experts=1"),
    ({"moe": {"router": {"class_path": "HashRouter"}}}, "class_path=HashRouter"),
]

TEXT = "def f(x) :\n\treturn  'é' , \"日本\" . It isn't 🙂\r\n <|endoftext|> "


def assert_same_logits(one, other, ids):
    with torch.no_grad():
        torch.testing.assert_close(one(ids).logits, other(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "settings"), EXACT)
def test_exported_folder_has_our_logits_and_comes_back(model_type, settings, ours, as_run, ids, tmp_path):
    model = ours(**settings)
    cli.run(["export", as_run(model), str(tmp_path / "out")])
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert exported.config.model_type == model_type
    assert not any(report.values())
    stored = json.loads((tmp_path / "out/config.json").read_text())  # under the names of transformers 4
    assert stored["rope_theta"] == model.arch.rope_theta
    assert (
        stored.get("partial_rotary_factor", 0.5 if model_type == "glm4_moe" else 1)
        == model.arch.rotary_fraction
    )
    assert model_type != "qwen3_moe" or stored["num_experts"] == model.arch.moe.num_experts
    assert_same_logits(exported, model, ids)
    cli.run(["import", str(tmp_path / "out"), str(tmp_path / "back")])
    assert_same_logits(load(tmp_path / "back")[0], model, ids)


@pytest.mark.parametrize(("settings", "named"), REFUSED)
def test_model_without_counterpart_is_refused_by_setting(settings, named, ours, as_run, tmp_path):
    with pytest.raises(UserError, match=named):
        cli.run(["export", as_run(ours(**settings)), str(tmp_path / "out")])
    assert os.listdir(tmp_path) == ["run"]


def test_shared_expert_under_softmax_is_merged_only_on_request(ours, ids):
    model = ours(qk_norm="head", moe={"shared_experts": 1, "router": {"scale": 2.0}})
    with pytest.raises(UserError, match="shared_experts=1"):
        to_transformers(model)
    with pytest.warns(SetupWarning, match="more parameters"):
        assert_same_logits(to_transformers(model, merge_shared=True), model, ids)


def test_conversions_leave_their_source_alone(ours, ids):
    model = ours(attention_scale="d_model", moe={"router": FOLDED})
    before = model(ids).logits
    exported, second = to_transformers(model), to_transformers(model)
    for copy in (from_transformers(exported), second):
        for tensor in copy.state_dict().values():
            tensor.zero_()
    assert torch.equal(model(ids).logits, before)
    assert_same_logits(exported, model, ids)


def test_router_of_the_users_own_is_refused_without_importing_it(ours, as_run, tmp_path):
    model = ours()
    object.__setattr__(model.arch.moe.router, "class_path", "no_such_module.MyRouter")
    with pytest.raises(UserError, match=r"counterpart for: moe.router.class_path=no_such_module.MyRouter"):
        cli.run(["export", as_run(model), str(tmp_path / "out")])


def test_experts_are_saved_one_by_one_as_in_published_checkpoints(ours, as_run, tmp_path):
    cli.run(["export", as_run(ours()), str(tmp_path / "out")])
    assert "model.layers.0.block_sparse_moe.experts.7.w3.weight" in load_file(
        tmp_path / "out/model.safetensors"
    )


def with_first_token():
    """A BPE whose file puts a special token before each text, which an earlier release trained without."""
    bpe = train_bpe([TEXT] * 2, 280)
    backend = bpe.to_backend()
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    return SubwordTokenizer(backend.to_str(), bpe.eot_id)


TOKENIZERS = {
    "char": lambda: CharTokenizer("".join(sorted(set(TEXT)))),
    "char without end": lambda: CharTokenizer("".join(sorted(set(TEXT))), eot=False),
    "byte": ByteTokenizer,
    "bpe": lambda: train_bpe([TEXT] * 2, 280),
    "first token": with_first_token,
}
# AutoTokenizer also looks at the model's type, so each family is here.
ONE_OF_EACH = dict(reversed(EXACT))


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [*(("char", name) for name in ONE_OF_EACH), *((kind, "glm4_moe") for kind in list(TOKENIZERS)[1:])],
)
def test_auto_tokenizer_and_pipeline_give_our_ids_and_text(kind, model_type, ours, as_run, tmp_path):
    tokenizer = TOKENIZERS[kind]()
    model = ours(**ONE_OF_EACH[model_type], vocab_size=tokenizer.vocab_size, context_length=96)
    out = str(tmp_path / "out")
    cli.run(["export", as_run(model, tokenizer), out])

    exported, prompt = AutoTokenizer.from_pretrained(out), tokenizer.encode(TEXT)
    assert exported(TEXT)["input_ids"] == prompt
    assert exported.decode(prompt) == TEXT
    assert (len(exported), exported.eos_token_id) == (tokenizer.vocab_size, tokenizer.eot_id)

    [new] = generate(model, [prompt], 8, temperature=0, stop_id=tokenizer.eot_id)
    [result] = pipeline("text-generation", out, device="cpu")(TEXT, max_new_tokens=8, do_sample=False)
    assert result["generated_text"] == tokenizer.decode(prompt + new)

    cli.run(["import", out, str(tmp_path / "back")])
    back = load(tmp_path / "back")[1]
    assert (back.encode(TEXT), back.decode(prompt), back.eot_id) == (prompt, TEXT, tokenizer.eot_id)


def test_folder_with_files_is_left_alone_and_an_empty_one_is_filled(ours, as_run, tmp_path, monkeypatch):
    run, out = as_run(ours()), tmp_path / "out"
    out.mkdir()
    (out / "config.json").write_text("mine")
    for taken in (out, out / "config.json", run):
        with pytest.raises(UserError, match="already exists"):
            cli.run(["export", run, str(taken)])
    assert [file.read_text() for file in out.iterdir()] == ["mine"]

    (out / "config.json").unlink()
    monkeypatch.chdir(out)
    cli.run(["export", run, "."])
    assert os.stat("model.safetensors").st_mode == os.stat("config.json").st_mode
    assert not any(name.startswith(".") for name in os.listdir())


def test_failure_after_the_weights_leaves_no_folder(ours, as_run, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", full_disk)
    with pytest.raises(OSError, match="No space"):
        cli.run(["export", as_run(ours()), str(tmp_path / "out")])
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("verb", ["export", "import"])
def test_missing_extra_says_how_to_install_it(verb, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install 'moe-lightning\[transformers\]'"):
        cli.run([verb, "from", "to"])


@pytest.mark.parametrize(
    "moe, named",
    [
        ({"zero_experts": 2}, "zero_experts=2"),
        ({"router": {"class_path": "TopPRouter"}}, "class_path=TopPRouter"),
        ({"router": {"class_path": "ReLURouter"}}, "class_path=ReLURouter"),
    ],
)
def test_a_varying_number_of_experts_is_refused(ours, moe, named):
    with pytest.raises(UserError, match=named):
        to_transformers(ours(moe=moe))


def test_ids_beyond_the_tokenizer_are_never_sampled_from_an_export(ours, as_run, tmp_path):
    cli.run(["export", as_run(ours(vocab_size=600)), str(tmp_path / "out")])
    ids = torch.tensor([[97]] * 8)
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 8}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(ids, **sampling).max() <= 256
