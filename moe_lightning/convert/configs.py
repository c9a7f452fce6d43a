"""From a transformers config to an Architecture, or to the reasons why there is none."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from moe_lightning.convert.families import (
    ALWAYS_RENORMALIZED,
    FAMILIES,
    GLM4_MOE,
    ONLY_EXPERTS,
    QWEN3_MOE,
    WITH_MULTIPLIERS,
    Family,
)
from moe_lightning.errors import UserError, warn
from moe_lightning.model.architecture import MULTIPLIERS, Architecture, MoEConfig, RouterConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Each of these changes the logits, or how the weights are to be read, as soon as it is set.
UNSUPPORTED = ("clip_qkv", "attention_chunk_size", "per_layer_config", "quantization_config", "auto_map")


def family_named(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"cannot import model_type {model_type!r}. Choose a model of: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def read_architecture(config: "PreTrainedConfig", context_length: int | None = None) -> Architecture:
    """The architecture with `config`'s logits on sequences of up to `context_length` tokens."""
    family = family_named(config.model_type)
    if context_length is None:
        context_length = config.max_position_embeddings
    features = list(_unsupported(config, family, context_length))
    if features:
        raise UserError(
            f"this model's config has {', '.join(features)}, which moe_lightning does not compute. "
            "Choose a model without that"
        )
    if getattr(config, "router_jitter_noise", 0):
        warn(
            "router_jitter_noise acts only in training, and is left out. "
            "The nearest setting is model.arch.moe.router.noise"
        )
    attention_bias = bool(family.biases) and config.attention_bias
    head_dim = getattr(config, "head_dim", None)
    has_qk_norm = family is not GLM4_MOE or config.use_qk_norm
    multipliers: dict[str, Any] = {}
    if family in WITH_MULTIPLIERS:
        multipliers = {name: float(getattr(config, name)) for name in MULTIPLIERS}
    d_ff = config.intermediate_size
    if family in ONLY_EXPERTS:  # there it is one expert's width, so take the dense twin's
        d_ff *= config.num_experts_per_tok
    return Architecture(
        vocab_size=config.vocab_size,
        d_model=config.hidden_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        context_length=context_length,
        d_ff=d_ff,
        dropout=float(config.attention_dropout or 0),
        moe=_read_experts(config, family),
        n_kv_heads=config.num_key_value_heads,
        head_dim=head_dim or config.hidden_size // config.num_attention_heads,
        qk_norm=family.qk_norms[-1] if has_qk_norm else None,
        rope_theta=float(_rope(config)["rope_theta"]),
        rotary_fraction=float(_rope(config).get("partial_rotary_factor", 1)),
        norm_eps=config.rms_norm_eps,
        qkv_bias=attention_bias,
        attention_output_bias=attention_bias and "attention_output_bias" in family.biases,
        ffn_bias="ffn_bias" in family.biases and config.mlp_bias,
        tie_embeddings=config.tie_word_embeddings,
        dropout_sites=["attention"],
        **multipliers,
    )


def longest_context(config: "PreTrainedConfig") -> int:
    """The model's own limit, as far as a sliding window has no effect."""
    limit = config.max_position_embeddings
    return min(limit, _sliding_window(config) or limit)


def _sliding_window(config: "PreTrainedConfig") -> int | None:
    stored = config.to_dict()
    kinds = stored.get("layer_types") or ["sliding_attention"]
    return stored.get("sliding_window") if "sliding_attention" in kinds else None


def _rope(config: "PreTrainedConfig") -> dict[str, Any]:
    return dict(config.rope_parameters)


def _unsupported(config: "PreTrainedConfig", family: Family, context_length: int) -> Iterator[str]:
    stored = config.to_dict()
    yield from (name for name in UNSUPPORTED if stored.get(name) not in (None, {}))
    if config.hidden_act not in ("silu", "swish"):
        yield f"hidden_act={config.hidden_act}"
    if not stored.get("is_causal", True):
        yield "is_causal=false"
    rope = _rope(config)
    if rope.get("rope_type") != "default":
        yield f"rope scaling (rope_parameters or rope_scaling, of type {rope.get('rope_type')})"
    if rope.get("partial_rotary_factor", 1) != 1 and family is not GLM4_MOE:
        yield f"partial_rotary_factor={rope['partial_rotary_factor']}"
    other_kinds = set(stored.get("layer_types") or []) - {"full_attention", "sliding_attention"}
    if other_kinds:
        yield f"layer_types={sorted(other_kinds)}"
    window = _sliding_window(config)
    if window is not None and window < context_length:
        yield f"sliding_window={window} (which has no effect with --context_length={window} or less)"


def _read_moe_layers(config: "PreTrainedConfig", family: Family) -> list[int]:
    layers = list(range(config.num_hidden_layers))
    if family is GLM4_MOE:
        return layers[config.first_k_dense_replace :]
    if family is QWEN3_MOE:
        step = config.decoder_sparse_step
        return [layer for layer in layers[step - 1 :: step] if layer not in config.mlp_only_layers]
    return layers


def _read_experts(config: "PreTrainedConfig", family: Family) -> MoEConfig | None:
    if family.score is None:
        return None
    moe_layers = _read_moe_layers(config, family)
    if not moe_layers or not config.num_local_experts:
        return None
    dense_layers, every = _read_layout(moe_layers, config.num_hidden_layers)
    renormalize = family in ALWAYS_RENORMALIZED or config.norm_topk_prob
    router = RouterConfig(score=family.score, renormalize=renormalize)
    shared_experts = 0
    if family is GLM4_MOE:
        scale = float(config.routed_scaling_factor)
        router = replace(router, scale=scale, groups=config.n_group, top_groups=config.topk_group)
        shared_experts = config.n_shared_experts
    return MoEConfig(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        shared_experts=shared_experts,
        d_expert=config.intermediate_size if family in ONLY_EXPERTS else config.moe_intermediate_size,
        dense_layers=dense_layers,
        every=every,
        router=router,
    )


def _read_layout(moe_layers: list[int], n_layers: int) -> tuple[int, int]:
    """The `dense_layers` and `every` that put experts in exactly those layers."""
    first = moe_layers[0]
    for every in range(1, first + 2):
        if moe_layers == list(range(first, n_layers, every)):
            return first + 1 - every, every
    raise UserError(
        f"this model's mlp_only_layers leave experts in layers {moe_layers}. moe_lightning has leading dense "
        "layers and then experts in every n-th layer. Choose a model that is laid out in that way"
    )
