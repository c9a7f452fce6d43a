"""Plain data that decides the function a model computes."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from moe_lightning.errors import require, require_positive

DropoutSite = Literal["attention", "attention_output", "ffn_hidden", "ffn_output", "expert_output"]

TWIN_TOLERANCE = 0.02
FIXED_ROUTERS, VARYING_ROUTERS = ("Router", "HashRouter"), ("TopPRouter", "ReLURouter")
MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


@dataclass(frozen=True)
class RouterConfig:
    """How a token's experts are chosen and weighted.

    Args:
        class_path: Router (learned top-k), HashRouter, TopPRouter, ReLURouter, or my_file.MyRouter.
        init_args: Further arguments for the class, such as TopPRouter's p.
        score: What turns logits into scores.
        renormalize: Make a token's chosen weights sum to 1. null: yes, unless top_k is 1, or with
            TopPRouter, ReLURouter or zero_experts.
        scale: Multiplies the chosen weights.
        temperature: Divides the logits.
        noise: Standard deviation of Gaussian noise on the logits, in training only.
        groups: Split the experts into this many groups (DeepSeek-V3).
        top_groups: A token chooses among the experts of its best this many groups.
    """

    class_path: str = "Router"
    init_args: dict[str, Any] = field(default_factory=dict)
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool | None = None
    scale: float = 1.0
    temperature: float = 1.0
    noise: float = 0.0
    groups: int = 1
    top_groups: int = 1

    def __post_init__(self) -> None:
        name = "model.arch.moe.router"
        require(isinstance(self.class_path, str), f"{name}.class_path must name a class")
        require(isinstance(self.init_args, dict), f"{name}.init_args must hold `key: value` arguments")
        require_positive(self, name, "scale", "temperature", "groups", "top_groups")
        require(self.noise >= 0, f"{name}.noise must be 0 or more, not {self.noise}")
        require(
            self.top_groups <= self.groups,
            f"{name}.top_groups ({self.top_groups}) must not exceed groups ({self.groups})",
        )


@dataclass(frozen=True)
class MoEConfig:
    """The Mixture-of-Experts feed-forward.

    Args:
        num_experts: Routed experts in each MoE layer.
        top_k: Routed experts that a token visits; the most, if the router may leave slots empty.
        shared_experts: Further experts that every token visits.
        d_expert: Hidden width of an expert. null: d_ff over the experts of an average token, to match
            the dense twin.
        dense_layers: This many leading layers stay dense.
        every: After those, every n-th layer is an MoE layer.
        capacity_factor: In training an expert takes at most this times its even share. null: no dropping.
        router: How a token's experts are chosen and weighted.
        zero_experts: Further router outputs, which return their input and cost nothing (LongCat-Flash).
        target_experts: The mean number of routed experts for a token, where that varies. null: top_k / 2 for
            TopPRouter and ReLURouter, the real experts' even share of top_k with zero_experts, else top_k.
    """

    num_experts: int = 8
    top_k: int = 2
    shared_experts: int = 0
    d_expert: int | None = None
    dense_layers: int = 0
    every: int = 1
    capacity_factor: float | None = None
    router: RouterConfig = field(default_factory=RouterConfig)
    zero_experts: int = 0
    target_experts: float | None = None

    def __post_init__(self) -> None:
        name, router = "model.arch.moe", self.router
        require_positive(self, name, "num_experts", "top_k", "d_expert", "every", "capacity_factor")
        for count in ("shared_experts", "dense_layers", "zero_experts"):
            require(getattr(self, count) >= 0, f"{name}.{count} must be 0 or more")
        require(
            self.top_k <= self.num_experts,
            f"{name}.top_k ({self.top_k}) must not exceed num_experts ({self.num_experts})",
        )
        require(
            self.num_experts % router.groups == 0,
            f"{name}.router.groups ({router.groups}) must divide num_experts ({self.num_experts})",
        )
        reachable = self.num_experts // router.groups * router.top_groups
        require(
            self.top_k <= reachable,
            f"{name}.top_k ({self.top_k}) exceeds the {reachable} experts in router.top_groups groups",
        )
        self._check_varying()

    def _check_varying(self) -> None:
        name, router, target = "model.arch.moe", self.router.class_path, self.target_experts
        if self.zero_experts:
            require(
                router not in ("HashRouter", *VARYING_ROUTERS) and self.router.groups == 1,
                f"{name}.zero_experts needs a learned top-k router without groups. Set it to 0, or set "
                "router.class_path=Router and router.groups=1",
            )
        if target is None:
            return
        require(
            self.zero_experts or router not in FIXED_ROUTERS,
            f"{name}.target_experts would do nothing, since {router} gives every token top_k experts. "
            "Set it to null",
        )
        fewest = self.top_k - self.zero_experts if self.zero_experts else 0
        require(
            max(0, fewest) < target <= self.top_k,
            f"{name}.target_experts must be above {max(0, fewest)} and at most top_k ({self.top_k}), "
            f"not {target}",
        )

    @property
    def expected_experts(self) -> float:
        """The mean number of routed experts for a token, as planned. A run measures the true one."""
        if self.target_experts is not None:
            return self.target_experts
        if self.zero_experts:
            return self.top_k * self.num_experts / (self.num_experts + self.zero_experts)
        return self.top_k / 2 if self.router.class_path in VARYING_ROUTERS else self.top_k

    @property
    def renormalizes(self) -> bool:
        if self.router.renormalize is not None:
            return self.router.renormalize
        return self.top_k > 1 and not (self.zero_experts or self.router.class_path in VARYING_ROUTERS)

    def describe_choice(self) -> str:
        """As in "8 experts, top 2"."""
        if self.expected_experts == self.top_k:
            return f"top {self.top_k}"
        return f"about {self.expected_experts:.3g} and at most {self.top_k}"


@dataclass(frozen=True)
class Architecture:
    """A pre-norm causal transformer.

    Args:
        vocab_size: null: the tokenizer's.
        d_model: Width of the residual stream.
        n_layers: Transformer blocks.
        n_heads: Attention heads.
        context_length: The longest sequence, in tokens.
        d_ff: Hidden width of the dense feed-forward.
        dropout: Rate at each of dropout_sites.
        moe: The Mixture-of-Experts feed-forward. null: the dense twin.
        n_kv_heads: Key and value heads, for grouped-query attention. null: n_heads.
        head_dim: Width of a head. null: d_model / n_heads.
        qk_norm: RMSNorm on queries and keys, over each head (Qwen3) or the full width (OLMoE).
        attention_scale: Attention logits are divided by the square root of this.
        positions: Rotary positions, or a learned embedding.
        rope_theta: Base of the rotary frequencies.
        rotary_fraction: The leading part of each head that is rotated.
        norm: The norm before each branch and before the head.
        norm_eps: Its epsilon.
        final_norm: Whether there is a norm before the head.
        final_norm_eps: That norm's epsilon. null: norm_eps.
        activation: swiglu has three matrices, the others two.
        qkv_bias: Biases on queries, keys and values.
        attention_output_bias: A bias on attention's output projection.
        ffn_bias: Biases in feed-forwards and experts.
        head_bias: A bias on the logits.
        tie_embeddings: The head shares the token embedding's weight.
        dropout_sites: Where dropout acts. expert_output is before an expert's output is weighted.
        init: normal: N(0, init_std), zero biases. torch: torch's defaults. xavier: Xavier-uniform
            feed-forwards, router and qkv, N(0, init_std) embeddings, zero biases.
        init_std: See init.
        zero_init_outputs: Start each branch's output projection at zero.
        embedding_multiplier: Multiplies the token embeddings. This and the next three are Granite's.
        residual_multiplier: Multiplies each branch's output.
        attention_multiplier: Multiplies attention logits, in place of attention_scale. null: that.
        logits_scaling: Divides what the head reads.
    """

    vocab_size: int | None = None
    d_model: int = 128
    n_layers: int = 4
    n_heads: int = 4
    context_length: int = 128
    d_ff: int = 512
    dropout: float = 0.0
    moe: MoEConfig | None = field(default_factory=MoEConfig)
    n_kv_heads: int | None = None
    head_dim: int | None = None
    qk_norm: Literal["head", "full"] | None = None
    attention_scale: Literal["head_dim", "d_model"] = "head_dim"
    positions: Literal["rotary", "learned"] = "rotary"
    rope_theta: float = 10000.0
    rotary_fraction: float = 1.0
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    norm_eps: float = 1e-5
    final_norm: bool = True
    final_norm_eps: float | None = None
    activation: Literal["swiglu", "gelu", "relu", "silu"] = "swiglu"
    qkv_bias: bool = False
    attention_output_bias: bool = False
    ffn_bias: bool = False
    head_bias: bool = False
    tie_embeddings: bool = False
    dropout_sites: list[DropoutSite] = field(
        default_factory=lambda: ["attention", "attention_output", "ffn_output"]
    )
    init: Literal["normal", "torch", "xavier"] = "normal"
    init_std: float = 0.02
    zero_init_outputs: bool = False
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float | None = None
    logits_scaling: float = 1.0

    def __post_init__(self) -> None:
        name = "model.arch"
        require_positive(self, name, "vocab_size", "d_model", "n_layers", "n_heads", "context_length", "d_ff")
        require_positive(self, name, "n_kv_heads", "head_dim", "rope_theta", "norm_eps", "final_norm_eps")
        require_positive(self, name, "init_std", *MULTIPLIERS)
        require(
            self.attention_multiplier is None or self.attention_scale == "head_dim",
            f"{name}.attention_multiplier takes the place of attention_scale. Leave one at its default",
        )
        require(0 <= self.dropout < 1, f"{name}.dropout must be at least 0 and below 1, not {self.dropout}")
        require(0 < self.rotary_fraction <= 1, f"{name}.rotary_fraction must be above 0 and at most 1")
        require(
            self.moe is None or self.moe_layers,
            f"{name}.moe.dense_layers and moe.every leave none of the {self.n_layers} layers an MoE layer. "
            f"For a dense model set {name}.moe=null",
        )

    def check_attention(self) -> None:
        """Apart from the other checks, because an `MoELayer` on its own has no heads to fit its width."""
        name = "model.arch"
        require(
            self.head_dim or self.d_model % self.n_heads == 0,
            f"{name}.n_heads ({self.n_heads}) must divide d_model ({self.d_model})",
        )
        require(
            self.n_heads % self.kv_heads == 0,
            f"{name}.n_kv_heads ({self.kv_heads}) must divide n_heads ({self.n_heads})",
        )
        require(
            self.positions != "rotary" or (self.d_rotary > 0 and self.d_rotary % 2 == 0),
            f"rotary positions turn pairs of channels, but a head has {self.d_rotary} to turn. "
            f"Change {name}.n_heads, head_dim or rotary_fraction",
        )

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def d_head(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def attention_factor(self) -> float:
        """What attention logits are multiplied by."""
        width = self.d_head if self.attention_scale == "head_dim" else self.d_model
        return float(self.attention_multiplier or width**-0.5)

    @property
    def d_rotary(self) -> int:
        return int(self.d_head * self.rotary_fraction)

    @property
    def moe_layers(self) -> list[int]:
        """Indices of the blocks whose feed-forward is a mixture."""
        if self.moe is None:
            return []
        return list(range(self.moe.dense_layers + self.moe.every - 1, self.n_layers, self.moe.every))

    @property
    def has_own_router(self) -> bool:
        return self.moe is not None and self.moe.router.class_path not in FIXED_ROUTERS + VARYING_ROUTERS

    @property
    def d_expert(self) -> int:
        """An expert's hidden width.

        The one rounding rule: a multiple of 8, which the GPU's grouped products need, if the nearest is
        within 2% of the exact width; otherwise the nearest whole number.
        """
        assert self.moe is not None
        if self.moe.d_expert is not None:
            return self.moe.d_expert
        exact = self.d_ff / (self.moe.expected_experts + self.moe.shared_experts)
        aligned = 8 * round(exact / 8)
        return aligned if abs(aligned - exact) <= TWIN_TOLERANCE * exact else max(1, round(exact))

    def dropout_at(self, site: DropoutSite) -> float:
        return self.dropout if site in self.dropout_sites else 0.0

    def dense_twin(self) -> "Architecture":
        """The dense model of the same depth and width whose feed-forward is as wide as a token's experts."""
        if self.moe is None or self.moe.d_expert is None:
            return dataclasses.replace(self, moe=None)
        visited = (self.moe.expected_experts + self.moe.shared_experts) * self.moe.d_expert
        sparse = len(self.moe_layers) / self.n_layers
        return dataclasses.replace(self, moe=None, d_ff=round(sparse * visited + (1 - sparse) * self.d_ff))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Architecture":
        """A whole model's settings, as a config or a checkpoint holds them."""
        moe = values.get("moe", {})
        if moe is not None:
            moe = MoEConfig(**{**moe, "router": RouterConfig(**moe.get("router", {}))})
        arch = cls(**{**values, "moe": moe})
        arch.check_attention()
        return arch
