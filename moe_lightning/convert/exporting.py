"""From our model to transformers'."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from moe_lightning.convert import folding
from moe_lightning.convert.agreement import require_same_logits
from moe_lightning.convert.families import (
    ALWAYS_RENORMALIZED,
    GLM4_MOE,
    OLMOE,
    ONLY_EXPERTS,
    QWEN3_MOE,
    WITH_MULTIPLIERS,
    Family,
    choose_family,
    limits_groups,
)
from moe_lightning.convert.names import BIAS, links
from moe_lightning.errors import UserError, warn
from moe_lightning.extras import import_transformers
from moe_lightning.model.architecture import MULTIPLIERS, Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.pretrained.files import GENERATION
from moe_lightning.pretrained.tokenizers import TokenizerExport, write_json
from moe_lightning.runs.atomic import new_folder, require_free
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Export(NamedTuple):
    model: "PreTrainedModel"
    logit_difference: float  # the largest, from the run's


def to_transformers(model: CausalLM, *, merge_shared: bool = False) -> "PreTrainedModel":
    """A copy of `model` with the same logits, in float32 and eval mode, on the CPU.

    Raises a UserError that names the settings in the way if no family computes them. `merge_shared` admits
    softmax routing with shared experts, by copying those into every routed expert: a larger, slower model.
    """
    transformers = import_transformers()
    from transformers.initialization import no_init_weights

    biased = any(layer.router.selection_bias.any() for layer in model.moe_layers())
    family = choose_family(model.arch, biased, merge_shared)
    state = {name: tensor.to("cpu", torch.float32) for name, tensor in model.state_dict().items()}
    arch = _fold(model.arch, family, state)

    config = transformers.AutoConfig.for_model(family.model_type, **_settings(arch, family))
    if arch.moe is not None and (arch.d_model % 8 or arch.d_expert % 8):
        # The default, grouped_mm, raises on such widths. Only the public name is saved in config.json.
        config._experts_implementation = "eager"
        config.experts_implementation = "eager"
    with no_init_weights():
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    theirs.tie_weights()
    if arch.tie_embeddings:
        state["head.weight"] = state["token_embedding.weight"]

    # A weight that we lack, such as a bias or a lone expert's router, has no effect if it is zero.
    wanted = theirs.state_dict()
    weights = {name: tensor.new_zeros(()).expand_as(tensor) for name, tensor in wanted.items()}
    for ours, names in links(arch, family):
        if ours.endswith(BIAS) and family is not GLM4_MOE:
            continue
        if ours in state:
            parts = state[ours].split([len(wanted[name]) for name in names])
            weights.update(zip(names, parts, strict=True))
    theirs.load_state_dict(weights)
    return theirs.eval()


def export_run(run: str | Path, folder: str | Path) -> Export:
    """Write a run as a new folder for `from_pretrained`."""
    require_free(folder)
    checkpoint = Checkpoint(run)
    # Before loading, so that a router of the user's own is refused for what it is, and never imported.
    biased = any(checkpoint.tensor(name).any() for name in checkpoint.shapes() if name.endswith(BIAS))
    choose_family(checkpoint.arch, biased, merge_shared=True)

    model = load_model(checkpoint)
    tokens = TokenizerExport(checkpoint.open_tokenizer(), checkpoint.context_limit)
    theirs = to_transformers(model, merge_shared=True)
    difference = require_same_logits(model, theirs)
    theirs.config.update({"max_position_embeddings": checkpoint.context_limit, **tokens.config_ids()})
    generation = tokens.generation_settings(theirs.config.vocab_size, _was_trained(checkpoint))
    with new_folder(folder) as staging:
        try:
            theirs.save_pretrained(staging)
            _add_older_names(staging / "config.json")
            write_json(staging / GENERATION, generation)  # transformers refuses to save some published ones
            tokens.save(staging)
        except Exception as error:
            # safetensors and tokenizers raise no OSError, but pass on the system's message with this ending.
            if "(os error " not in str(error):
                raise
            raise UserError(f"cannot write {folder} ({error}). Free some space") from error
        # safetensors makes its files readable for their owner alone, whatever the umask.
        for weights in staging.glob("*.safetensors"):
            shutil.copymode(staging / "config.json", weights)
    return Export(theirs, difference)


def _was_trained(checkpoint: Checkpoint) -> bool:
    """Whether these weights, or those that they were made from, have taken a step here."""
    steps = checkpoint.step
    origin = checkpoint.record.origin
    while origin is not None:
        steps += origin.step
        origin = origin.record.origin if origin.record else None
    return steps > 0


def _add_older_names(config_file: Path) -> None:
    """transformers 4 does not know the names that version 5 writes, and would silently take its defaults."""
    config = json.loads(config_file.read_bytes())
    rope = config["rope_parameters"]
    config["rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if config["model_type"] == QWEN3_MOE.model_type and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    write_json(config_file, config)


def _fold(arch: Architecture, family: Family, state: folding.State) -> Architecture:
    """Rewrite `state` without the settings that the family lacks. Returns the architecture that fits it."""
    arch = folding.fold_attention_scale(arch, state)
    arch = folding.fold_temperature(arch, state)
    if family is GLM4_MOE:
        return arch
    if arch.moe is None:
        return folding.as_one_expert(arch, state) if family is OLMOE else arch
    if arch.moe.shared_experts:
        warn(
            f"{family.title} has no shared experts, so each routed expert holds a copy of them: "
            "the same logits from more parameters"
        )
    arch = folding.fold_router_scale(arch, state)
    return folding.merge_shared_experts(arch, state)


def _settings(arch: Architecture, family: Family) -> dict[str, Any]:
    """The arguments of the family's config class."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(arch.rope_theta)}
    settings: dict[str, Any] = {
        "vocab_size": arch.vocab_size,
        "hidden_size": arch.d_model,
        "intermediate_size": arch.d_ff,
        "num_hidden_layers": arch.n_layers,
        "num_attention_heads": arch.n_heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.d_head,
        "max_position_embeddings": arch.context_length,
        "rms_norm_eps": float(arch.norm_eps),
        "rope_parameters": rope,
        "attention_dropout": float(arch.dropout_at("attention")),
        "tie_word_embeddings": arch.tie_embeddings,
        # The defaults are ids in the published models' vocabularies.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if family.biases:
        settings["attention_bias"] = arch.qkv_bias or arch.attention_output_bias
    if family in WITH_MULTIPLIERS:
        multipliers = {name: getattr(arch, name) for name in MULTIPLIERS}
        multipliers["attention_multiplier"] = arch.attention_factor  # it may be null with us
        settings |= {name: float(value) for name, value in multipliers.items()}
    if "ffn_bias" in family.biases:
        settings["mlp_bias"] = arch.ffn_bias
    if family is GLM4_MOE:
        rope["partial_rotary_factor"] = float(arch.rotary_fraction)
        settings.update(
            partial_rotary_factor=float(arch.rotary_fraction),
            use_qk_norm=arch.qk_norm == "head",
            first_k_dense_replace=min(arch.moe_layers, default=arch.n_layers),
            num_mtp_layers=0,
        )
    return settings | _expert_settings(arch, family)


def _expert_settings(arch: Architecture, family: Family) -> dict[str, Any]:
    moe = arch.moe
    if moe is None:
        return {}
    width_key = "intermediate_size" if family in ONLY_EXPERTS else "moe_intermediate_size"
    settings = {"num_experts_per_tok": moe.top_k, width_key: arch.d_expert}
    if family in ALWAYS_RENORMALIZED:
        return settings | {"num_local_experts": moe.num_experts}
    settings["norm_topk_prob"] = moe.renormalizes
    if family is OLMOE:
        return settings | {"num_experts": moe.num_experts}
    if family is QWEN3_MOE:
        dense = [layer for layer in range(arch.n_layers) if layer not in arch.moe_layers]
        return {**settings, "num_experts": moe.num_experts, "mlp_only_layers": dense}
    return {
        **settings,
        "n_routed_experts": moe.num_experts,
        "n_shared_experts": moe.shared_experts,
        "routed_scaling_factor": float(moe.router.scale),
        "n_group": moe.router.groups if limits_groups(moe) else 1,
        "topk_group": moe.router.top_groups if limits_groups(moe) else 1,
    }
