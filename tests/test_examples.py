"""Takes each file of examples/ through every verb, against sizes worked by hand."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml

from moe_lightning import CausalLM, UserError, generate, load
from moe_lightning.cli import run
from moe_lightning.model.accounting import measure
from moe_lightning.model.generation import works_with_cache
from moe_lightning.training.fitting.setup import RunSetup
from tests.readers import summary, weights

FOLDER = Path(__file__).parents[1] / "examples"

# The stock model here: width 16, 2 layers, context 16, and 4 experts of hidden width 16, top 2.
VOCABULARY = 256 + 1
ATTENTION, ROUTER, EXPERT, NORMS = 4 * 16 * 16, 4 * 16, 3 * 16 * 16, 5 * 16
TOTAL = 2 * VOCABULARY * 16 + NORMS + 2 * (ATTENTION + ROUTER + 4 * EXPERT)
ACTIVE = TOTAL - 2 * 2 * EXPERT
FLOPS = 6 * (VOCABULARY * 16 + 2 * (ATTENTION + ROUTER + 2 * EXPERT)) + 12 * 2 * 16 * 16
LATENT = 2 * 16 * 8 - ROUTER // 2  # what a latent layer adds, apart from halving its experts
SIZES = {  # total and active parameters, and FLOPs
    "bigram_hash.py": (TOTAL - 2 * ROUTER, ACTIVE - 2 * ROUTER, FLOPS - 6 * 2 * ROUTER),
    "hash_first_layer.yaml": (TOTAL - ROUTER, ACTIVE - ROUTER, FLOPS - 6 * ROUTER),
    "soft_cap.py": (TOTAL, ACTIVE, FLOPS),
    "latent_experts.py": (
        TOTAL + 2 * (LATENT - 2 * EXPERT),
        ACTIVE + 2 * (LATENT - EXPERT),
        FLOPS + 6 * 2 * (LATENT - EXPERT),
    ),
    "expert_pool.py": (TOTAL - 4 * EXPERT, ACTIVE, FLOPS),
    "value_embeddings.py": (TOTAL + 2 * VOCABULARY * 16, ACTIVE + 2 * 16, FLOPS),
}
COMMON = [
    "--data.tokenizer=byte",
    "--model.arch.init=torch",
    "--model.balancers.bias=SignBias",
    "--model.optim.name=muon",
]


def flags_of(name):
    """What the file itself says to give."""
    if name.endswith(".yaml"):
        return ["--config", str(FOLDER / name)]
    return re.findall(r"^--model\S+", (FOLDER / name).read_text(), re.MULTILINE)


def allow(name):
    return [f"examples.{Path(name).stem}"]


def sizes(figures):
    return tuple(figures[key] for key in ("total_parameters", "active_parameters", "flops_per_token"))


def test_each_example_is_short_and_uses_only_exported_names():
    assert {path.name for path in FOLDER.glob("*.*")} == set(SIZES)
    for name in SIZES:
        text = (FOLDER / name).read_text()
        assert len(text.splitlines()) < 40
        assert not re.search(r"\b_[a-z]|moe_lightning\.", text)


@pytest.mark.parametrize("name", SIZES)
def test_an_example_has_the_sizes_worked_by_hand(name, small_flags):
    arch = RunSetup.from_argv(
        [*small_flags, *flags_of(name), f"--model.arch.vocab_size={VOCABULARY}"]
    ).config.arch
    assert sizes(measure(arch)._asdict()) == SIZES[name]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if "pool" in name else pytest.mark.slow) for name in SIZES]
)
def test_an_example_trains_continues_and_opens_in_every_verb(name, fit_small, capsys):
    flags = [*flags_of(name), *COMMON]
    folder = fit_small("run", *flags, "--checkpoint.keep_every_n_steps=2")
    assert sizes(summary(folder)) == SIZES[name] and not summary(folder)["uncounted"]
    continued = fit_small("continued", *flags, f"--ckpt_path={folder / 'checkpoints/step-00000002.ckpt'}")
    torch.testing.assert_close(weights(continued), weights(folder), rtol=0, atol=0)

    def verb(word, *more):
        capsys.readouterr()
        run([word, str(folder), "--allow", *allow(name), "--json", *more])
        return json.loads(capsys.readouterr().out)

    validated = verb("validate")
    assert validated["val_loss"] == pytest.approx(summary(folder)["val_loss"], abs=1e-6)
    assert sizes(validated) == SIZES[name]
    analysis = verb("analyze", "--knockout_tokens=0")
    assert analysis["val_loss"] == pytest.approx(summary(folder)["val_loss"], abs=1e-6)

    model, tokenizer = load(folder, allow(name))
    assert works_with_cache(model) and all(router.selection_bias.any() for router in model.routers())
    (full_passes,) = generate(model, [tokenizer.encode("the")], 10, temperature=0, use_cache=False)
    assert generate(model, [tokenizer.encode("the")], 10, temperature=0) == [full_passes]
    run(["generate", str(folder), "--allow", *allow(name), "--prompt=the", "--max_new_tokens=3"])

    with pytest.raises(UserError, match=r"no transformers family computes.*(examples\.|by_layer)"):
        run(["export", str(folder), str(folder.parent / "exported")])
    if name.endswith(".py"):
        with pytest.raises(UserError, match=f"--allow '{allow(name)[0]}"):
            load(folder)


@pytest.mark.slow
@pytest.mark.parametrize("own_router", [False, True])
def test_the_examples_compile_once(small_flags, own_router):
    """A router that might leave slots empty breaks the graph at the experts, as TopPRouter does."""
    flags = [flag for name in SIZES for flag in flags_of(name) if own_router or "bigram" not in name]
    more = "--model.arch.vocab_size=20", "--model.arch.lookup.rows=50", "--model.arch.init=torch"
    model = CausalLM(RunSetup.from_argv([*small_flags, *flags, *more]).config.arch, seed=0)
    batches = torch.randint(20, (3, 2, 16), generator=torch.Generator().manual_seed(0))

    def gradients(ids):
        return torch.autograd.grad(model(ids, targets=ids).loss, list(model.parameters()))

    expected = [gradients(ids) for ids in batches]
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=not own_router)
    found = [gradients(batches[0])]
    with torch.compiler.set_stance("fail_on_recompile"):
        found += [gradients(ids) for ids in batches[1:]]
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_a_study_counts_the_models_that_trained(small_flags, tmp_path, capsys):
    arms = {
        "stock": {},
        "hash_first_layer.yaml": yaml.safe_load((FOLDER / "hash_first_layer.yaml").read_text()),
    }
    for name in SIZES.keys() - arms.keys():
        key, _, value = flags_of(name)[0].removeprefix("--").partition("=")
        arms[name] = {key: value}
    arms["changed"] = {"model.class_path": "tests.changing.OnePool"}
    arms["twin"] = {**arms["latent_experts.py"], **arms["soft_cap.py"], "twin": "active"}
    study = tmp_path / "study.yaml"
    study.write_text(yaml.safe_dump({"arms": arms, "baseline": "stock", "equal_time": False, "seeds": [0]}))
    run(
        [
            "compare",
            "--config",
            str(study),
            *small_flags,
            *COMMON[:2],
            f"--run_dir={tmp_path / 'out'}",
            "--json",
        ]
    )
    found = {name: sizes(arm) for name, arm in json.loads(capsys.readouterr().out)["arms"].items()}
    assert found == SIZES | {
        "stock": (TOTAL, ACTIVE, FLOPS),
        "changed": SIZES["expert_pool.py"],
        "twin": (ACTIVE - 2 * ROUTER, ACTIVE - 2 * ROUTER, FLOPS - 6 * 2 * ROUTER),
    }
