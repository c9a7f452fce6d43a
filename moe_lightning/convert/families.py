"""What each of transformers' model families can compute, and which one fits an architecture."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Literal, NamedTuple

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import MULTIPLIERS, Architecture, MoEConfig

BIASES = ("qkv_bias", "attention_output_bias", "ffn_bias")
ATTENTION_BIASES = BIASES[:2]

# Export refuses a field of Architecture that is not listed here, since it might change the logits. List a new
# one once export carries it over, folds it into the weights or refuses it, or if it acts only in training.
KNOWN_FIELDS = {
    "": """vocab_size d_model n_layers n_heads context_length d_ff dropout moe n_kv_heads head_dim qk_norm
        attention_scale positions rope_theta rotary_fraction norm norm_eps final_norm final_norm_eps
        activation qkv_bias attention_output_bias ffn_bias head_bias tie_embeddings dropout_sites init
        init_std zero_init_outputs embedding_multiplier residual_multiplier attention_multiplier
        logits_scaling lookup parts shifted_keys value_embeddings""",
    "moe.": """num_experts top_k shared_experts d_expert dense_layers every capacity_factor router
        zero_experts target_experts by_layer""",
    "moe.router.": "class_path init_args score renormalize scale temperature noise groups top_groups",
    "lookup.": "rows order",
    "parts.": "embedding block attention moe experts head",
}


class Family(NamedTuple):
    model_type: str
    title: str
    qk_norms: tuple[Literal["head", "full"] | None, ...]
    biases: tuple[str, ...]
    score: Literal["softmax", "sigmoid"] | None = None  # None: it has no experts


LLAMA = Family("llama", "Llama", (None,), BIASES)
QWEN3 = Family("qwen3", "Qwen3", ("head",), ATTENTION_BIASES)
MIXTRAL = Family("mixtral", "Mixtral", (None,), (), "softmax")
OLMOE = Family("olmoe", "OLMoE", ("full",), ATTENTION_BIASES, "softmax")
QWEN3_MOE = Family("qwen3_moe", "Qwen3-MoE", ("head",), ATTENTION_BIASES, "softmax")
GLM4_MOE = Family("glm4_moe", "GLM-4-MoE", (None, "head"), ("qkv_bias",), "sigmoid")
GRANITE = Family("granite", "Granite", (None,), BIASES)
GRANITE_MOE = Family("granitemoe", "Granite MoE", (None,), ATTENTION_BIASES, "softmax")

FAMILIES = {
    family.model_type: family
    for family in (LLAMA, QWEN3, MIXTRAL, OLMOE, QWEN3_MOE, GLM4_MOE, GRANITE, GRANITE_MOE)
}
WITH_MULTIPLIERS = (GRANITE, GRANITE_MOE)
ONLY_EXPERTS = (MIXTRAL, OLMOE, GRANITE_MOE)  # they have no dense layer, so intermediate_size is an expert's
ALWAYS_RENORMALIZED = (MIXTRAL, GRANITE_MOE)


def choose_family(arch: Architecture, biased: bool = False, merge_shared: bool = False) -> Family:
    """The first family that computes the same logits as `arch`.

    `biased`: some selection bias is not zero. `merge_shared`: a family without shared experts will do, if
    a copy of them in every routed expert gives the same sum.
    """
    require_built_in_model(arch)
    unknown = list(_unknown_fields(arch))
    if unknown:
        raise UserError(
            f"export does not know what model.arch.{', '.join(unknown)} does, so it cannot keep the logits.\n"
            "Add it in moe_lightning/convert/families.py, or use the run through moe_lightning.load"
        )
    candidates = _candidates(arch)
    unsupported = {family: list(_unsupported(arch, family)) for family in candidates}
    if arch.moe is not None:
        for family in candidates:
            unsupported[family] += _unsupported_routing(arch, arch.moe, family, biased, merge_shared)
    nearest = min(candidates, key=lambda family: len(unsupported[family]))
    if unsupported[nearest]:
        raise UserError(
            f"no transformers family computes this model exactly. The nearest, {nearest.title}, has no "
            f"counterpart for: {', '.join(unsupported[nearest])}.\n"
            "Train without them (they are under model.arch), or use the run through moe_lightning.load"
        )
    return nearest


def require_built_in_model(arch: Architecture) -> None:
    """Refuse what no family has anything like."""
    settings = [f"parts.{name}={part.class_path}" for name, part in arch.parts.chosen().items()]
    if arch.lookup is not None:
        settings.append("lookup")
    if arch.shifted_keys:
        settings.append("shifted_keys")
    if arch.value_embeddings:
        settings.append("value_embeddings")
    if arch.moe is not None and arch.moe.by_layer:
        settings.append("moe.by_layer")
    if settings:
        raise UserError(
            f"no transformers family computes a model with: {', '.join(settings)}.\n"
            "Train without them (they are under model.arch), or use the run through moe_lightning.load"
        )


def _candidates(arch: Architecture) -> list[Family]:
    if any(getattr(arch, name) != getattr(Architecture, name) for name in MULTIPLIERS):
        return [GRANITE_MOE] if arch.moe else [GRANITE]
    if arch.moe:
        return [MIXTRAL, OLMOE, QWEN3_MOE, GLM4_MOE]
    # A dense model is also GLM-4-MoE with every layer dense, or OLMoE with one expert.
    return [LLAMA, QWEN3, GLM4_MOE, OLMOE]


def limits_groups(moe: MoEConfig) -> bool:
    """Whether groups change any choice. They do not if all are chosen, or if each has one expert."""
    return moe.router.top_groups < moe.router.groups < moe.num_experts


def _unknown_fields(settings: object, prefix: str = "") -> Iterator[str]:
    if not is_dataclass(settings):
        return
    for field in fields(settings):
        if field.name in KNOWN_FIELDS[prefix].split():
            yield from _unknown_fields(getattr(settings, field.name), f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def _unsupported(arch: Architecture, family: Family) -> Iterator[str]:
    fits = {
        "positions": arch.positions == "rotary",
        "norm": arch.norm == "rmsnorm",
        "activation": arch.activation == "swiglu",
        "final_norm": arch.final_norm,
        "final_norm_eps": arch.final_norm_eps in (None, arch.norm_eps),
        "head_bias": not arch.head_bias,
        "qk_norm": arch.qk_norm in family.qk_norms,
        "rotary_fraction": arch.d_rotary == arch.d_head or family is GLM4_MOE,
        "head_dim": arch.n_heads * arch.d_head == arch.d_model or family not in (OLMOE, *WITH_MULTIPLIERS),
        "n_heads": arch.d_model % arch.n_heads == 0 or family is not LLAMA,
    }
    for bias in BIASES:
        fits[bias] = bias in family.biases or not getattr(arch, bias)
    return (_spell(name, getattr(arch, name)) for name, fit in fits.items() if not fit)


def _unsupported_routing(
    arch: Architecture, moe: MoEConfig, family: Family, biased: bool, merge_shared: bool
) -> Iterator[str]:
    router = moe.router
    is_glm = family is GLM4_MOE
    if router.class_path != "Router":
        yield _spell("moe.router.class_path", router.class_path)
    if moe.zero_experts:
        yield _spell("moe.zero_experts", moe.zero_experts)
    if router.score != family.score:
        yield _spell("moe.router.score", router.score)
    if biased and not is_glm:
        yield "a selection bias that is not zero (from a balancer such as SignBias)"
    if limits_groups(moe) and not is_glm:
        yield _spell("moe.router.groups", router.groups)
    can_merge_shared = merge_shared and moe.renormalizes
    if moe.shared_experts and not is_glm and not can_merge_shared:
        yield _spell("moe.shared_experts", moe.shared_experts)
    if not moe.renormalizes and family in ALWAYS_RENORMALIZED:
        yield _spell("moe.router.renormalize", False)
    if moe.dense_layers and family in ONLY_EXPERTS:
        yield _spell("moe.dense_layers", moe.dense_layers)
    if moe.every > 1 and family is not QWEN3_MOE:
        yield _spell("moe.every", moe.every)
    if moe.num_experts == 1 and is_glm:  # its router always looks for a group's two best experts
        yield _spell("moe.num_experts", 1)


def _spell(name: str, value: object) -> str:
    """A setting as a user would type it."""
    if value is None:
        return f"{name}=null"
    if isinstance(value, bool):
        return f"{name}={str(value).lower()}"
    return f"{name}={value}"
