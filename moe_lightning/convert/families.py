"""What each of transformers' model families can compute, and which one suits an architecture."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture, MoEConfig

BIASES = ("qkv_bias", "attention_output_bias", "ffn_bias")
ATTENTION_BIASES = BIASES[:2]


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

FAMILIES = {family.model_type: family for family in (LLAMA, QWEN3, MIXTRAL, OLMOE, QWEN3_MOE, GLM4_MOE)}


def choose_family(arch: Architecture, biased: bool = False, merge_shared: bool = False) -> Family:
    """The first family that computes the same logits as `arch`.

    `biased`: some selection bias is not zero. `merge_shared`: a family without shared experts will do, if
    a copy of them in every routed expert gives the same sum.
    """
    # A dense model is also GLM-4-MoE with every layer dense, or OLMoE with one expert.
    candidates = (MIXTRAL, OLMOE, QWEN3_MOE, GLM4_MOE) if arch.moe else (LLAMA, QWEN3, GLM4_MOE, OLMOE)
    obstacles = {family: list(_obstacles(arch, family)) for family in candidates}
    if arch.moe is not None:
        for family in candidates:
            obstacles[family] += _routing_obstacles(arch, arch.moe, family, biased, merge_shared)
    nearest = min(candidates, key=lambda family: len(obstacles[family]))
    if obstacles[nearest]:
        raise UserError(
            f"no transformers family computes this model exactly. The nearest, {nearest.title}, has no "
            f"counterpart for: {', '.join(obstacles[nearest])}.\n"
            "Train without them (they are under model.arch), or use the run through moe_lightning.load"
        )
    return nearest


def limits_groups(moe: MoEConfig) -> bool:
    """Whether groups change any choice. The best of one-expert groups are just the best experts."""
    return moe.router.top_groups < moe.router.groups < moe.num_experts


def _obstacles(arch: Architecture, family: Family) -> Iterator[str]:
    fits = {
        "positions": arch.positions == "rotary",
        "norm": arch.norm == "rmsnorm",
        "activation": arch.activation == "swiglu",
        "final_norm": arch.final_norm,
        "final_norm_eps": arch.final_norm_eps in (None, arch.norm_eps),
        "head_bias": not arch.head_bias,
        "qk_norm": arch.qk_norm in family.qk_norms,
        "rotary_fraction": arch.d_rotary == arch.d_head or family is GLM4_MOE,
        "head_dim": arch.n_heads * arch.d_head == arch.d_model or family is not OLMOE,
        "n_heads": arch.d_model % arch.n_heads == 0 or family is not LLAMA,
        **{bias: not getattr(arch, bias) or bias in family.biases for bias in BIASES},
    }
    return (_spell(name, getattr(arch, name)) for name, fit in fits.items() if not fit)


def _routing_obstacles(
    arch: Architecture, moe: MoEConfig, family: Family, biased: bool, merge_shared: bool
) -> Iterator[str]:
    router, glm = moe.router, family is GLM4_MOE
    if router.class_path != "Router":
        yield _spell("moe.router.class_path", router.class_path)
    if router.score != family.score:
        yield _spell("moe.router.score", router.score)
    if biased and not glm:
        yield "a selection bias that is not zero (from a balancer such as SignBias)"
    if limits_groups(moe) and not glm:
        yield _spell("moe.router.groups", router.groups)
    if moe.shared_experts and not (glm or (merge_shared and moe.renormalizes)):
        yield _spell("moe.shared_experts", moe.shared_experts)
    if not moe.renormalizes and family is MIXTRAL:
        yield _spell("moe.router.renormalize", False)
    if moe.dense_layers and family in (MIXTRAL, OLMOE):
        yield _spell("moe.dense_layers", moe.dense_layers)
    if moe.every > 1 and family is not QWEN3_MOE:
        yield _spell("moe.every", moe.every)
    if moe.num_experts == 1 and glm:  # its router always looks for a group's two best experts
        yield _spell("moe.num_experts", 1)


def _spell(name: str, value: object) -> str:
    """A setting as a user would type it."""
    return f"{name}={'null' if value is None else str(value).lower() if type(value) is bool else value}"
