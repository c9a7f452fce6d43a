"""Plain data that decides the function a model computes."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from moe_lightning.errors import UserError, require, require_positive
from moe_lightning.model.part_settings import MOE_PARTS, LookupConfig, PartsConfig

DropoutSite = Literal["attention", "attention_output", "ffn_hidden", "ffn_output", "expert_output"]

TWIN_TOLERANCE = 0.02  # how far an MoE and its dense twin may differ in active parameters
FIXED_ROUTERS = ("Router", "HashRouter")  # these give every token top_k experts
VARYING_ROUTERS = ("TopPRouter", "ReLURouter")
MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
FOR_ALL_LAYERS = ("dense_layers", "every", "by_layer")  # the MoE settings that one layer cannot have

# These are past any published model. Within them, a model can be described in seconds, and the size in bytes
# of each of its weights fits the 64 bits that torch counts it in.
MAX_LAYERS = 1024
MAX_EXPERTS = 2**20
MAX_WIDTH = 2**17
MAX_D_EXPERT = 2**20
MAX_D_FF = 2**24
MAX_TOKENS = 2**31  # in the vocabulary, and in the context


def require_at_most(settings: object, prefix: str, limit: int, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value is None or value <= limit, f"{prefix}.{name} must be at most {limit:,}, not {value}")


@dataclass(frozen=True)
class RouterConfig:
    """How a token's experts are chosen and weighted.

    Args:
        class_path: The router's class: Router (learned top-k), HashRouter, TopPRouter, ReLURouter, or your
            own, such as my_file.MyRouter.
        init_args: Further arguments for that class, such as TopPRouter's p.
        score: The function that turns the router's logits into scores.
        renormalize: Whether the weights of a token's chosen experts are made to sum to 1. If null, they are,
            except when top_k is 1 and with TopPRouter, ReLURouter or zero_experts.
        scale: The weights of the chosen experts are multiplied by this.
        temperature: The router's logits are divided by this.
        noise: The standard deviation of Gaussian noise that is added to the logits in training.
        groups: The number of equal groups that the experts are split into, as in DeepSeek-V3.
        top_groups: The number of groups from which a token may choose its experts.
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
        require(0 <= self.noise < math.inf, f"{name}.noise must be 0 or more, and finite, not {self.noise}")
        require(
            self.top_groups <= self.groups,
            f"{name}.top_groups ({self.top_groups}) must not exceed groups ({self.groups})",
        )


@dataclass(frozen=True)
class MoEConfig:
    """The Mixture-of-Experts feed-forward.

    Args:
        num_experts: The number of routed experts in each MoE layer.
        top_k: The number of routed experts that a token visits. If the router may leave slots empty, this
            is the maximum.
        shared_experts: The number of further experts that every token visits.
        d_expert: The hidden width of an expert. If null, it is d_ff divided by the number of experts that an
            average token visits, which matches the dense twin.
        dense_layers: The number of layers at the start of the model that stay dense.
        every: After the dense layers, one layer in this many is an MoE layer.
        capacity_factor: In training, an expert takes at most this many times its even share of the tokens,
            and drops the rest. If null, no token is dropped.
        router: How a token's experts are chosen and weighted.
        zero_experts: The number of further experts that return their input and cost nothing, as in
            LongCat-Flash.
        target_experts: The mean number of routed experts for a token, for routers that vary it. If null, it
            is top_k / 2 for TopPRouter and ReLURouter, the real experts' even share of top_k with
            zero_experts, and otherwise top_k.
        by_layer: Other values of these settings for single layers, which count from 0, such as
            {0: {router.class_path: HashRouter}, 1: {num_experts: 16}}. As a flag:
            --model.arch.moe.by_layer.1.num_experts=16.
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
    by_layer: dict[int, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name = "model.arch.moe"
        router = self.router
        require_positive(self, name, "num_experts", "top_k", "d_expert", "every", "capacity_factor")
        for count in ("shared_experts", "dense_layers", "zero_experts"):
            require(getattr(self, count) >= 0, f"{name}.{count} must be 0 or more")
        require_at_most(self, name, MAX_EXPERTS, "num_experts", "shared_experts", "zero_experts")
        require_at_most(self, name, MAX_D_EXPERT, "d_expert")
        require(
            self.top_k <= self.num_experts,
            f"{name}.top_k ({self.top_k}) must not exceed num_experts ({self.num_experts})",
        )
        require(
            self.num_experts % router.groups == 0,
            f"{name}.router.groups ({router.groups}) must divide num_experts ({self.num_experts})",
        )
        reachable = self.reachable_experts
        require(
            self.top_k <= reachable,
            f"{name}.top_k ({self.top_k}) exceeds the {reachable} experts in router.top_groups groups",
        )
        self._check_varying()
        object.__setattr__(self, "by_layer", read_by_layer(self.by_layer))

    def at_layer(self, layer: int) -> "MoEConfig":
        """The settings of that block, with `by_layer` applied."""
        if not self.by_layer:
            return self
        changes = dict(self.by_layer.get(layer, {}))
        router = dict(changes.pop("router", {}))
        if router.get("class_path", self.router.class_path) != self.router.class_path:
            router.setdefault("init_args", {})  # the others' arguments are for their class
        else:
            router["init_args"] = self.router.init_args | router.get("init_args", {})
        return dataclasses.replace(
            self, **changes, router=dataclasses.replace(self.router, **router), by_layer={}
        )

    def _check_varying(self) -> None:
        name = "model.arch.moe"
        router = self.router.class_path
        target = self.target_experts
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
        fewest = max(0, self.top_k - self.zero_experts) if self.zero_experts else 0
        require(
            fewest < target <= self.top_k,
            f"{name}.target_experts must be above {fewest} and at most top_k ({self.top_k}), not {target}",
        )

    @property
    def reachable_experts(self) -> int:
        """The most that one token could take: not all, if it must keep to some groups."""
        return self.num_experts // self.router.groups * self.router.top_groups

    @property
    def expected_experts(self) -> float:
        """The mean number of routed experts for a token, as planned. A run measures the true one."""
        if self.target_experts is not None:
            return self.target_experts
        if self.zero_experts:
            return self.top_k * self.num_experts / (self.num_experts + self.zero_experts)
        if self.router.class_path in VARYING_ROUTERS:
            return self.top_k / 2
        return self.top_k

    @property
    def renormalizes(self) -> bool:
        if self.router.renormalize is not None:
            return self.router.renormalize
        count_varies = self.zero_experts > 0 or self.router.class_path in VARYING_ROUTERS
        return self.top_k > 1 and not count_varies

    def describe_choice(self) -> str:
        """How many experts a token visits, in words such as "top 2"."""
        if self.expected_experts == self.top_k:
            return f"top {self.top_k}"
        return f"about {self.expected_experts:.3g} and at most {self.top_k}"


def read_by_layer(given: object) -> dict[int, dict[str, Any]]:
    """`by_layer` in one spelling: layers as numbers and in order, nested keys, and no empty entry."""
    name = "model.arch.moe.by_layer"
    given = {} if given is None else given
    if not isinstance(given, dict):
        raise UserError(f"{name} must map layers to settings, as in {{1: {{num_experts: 16}}}}")
    layers = {}
    for layer, settings in given.items():
        require(str(layer).isdecimal(), f"{name} takes layer numbers from 0 as its keys, not {layer!r}")
        if settings is not None and settings != {}:
            layers[int(layer)] = _read_layer(f"{name}.{layer}", settings)
    return dict(sorted(layers.items()))


def _read_layer(name: str, given: object) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("router", {}), dict):
        raise UserError(f"{name} must hold `key: value` settings, such as router.class_path: HashRouter")
    settings = {}
    router = dict(given.get("router", {}))
    for key, value in given.items():
        if str(key).startswith("router."):
            router[key.removeprefix("router.")] = value
        elif key != "router":
            settings[key] = value
    for prefix, values, cls in ((name, settings, MoEConfig), (f"{name}.router", router, RouterConfig)):
        known = [each.name for each in dataclasses.fields(cls) if each.name not in FOR_ALL_LAYERS]
        for key in values:
            require(key in known, f"there is no setting {prefix}.{key}. It has: {', '.join(known)}")
    arguments = router.get("init_args", {})
    require(isinstance(arguments, dict), f"{name}.router.init_args must hold `key: value` arguments")
    return settings | {"router": router} if router else settings


@dataclass(frozen=True)
class Architecture:
    """A pre-norm causal transformer.

    Args:
        vocab_size: The number of token ids. If null, it is the tokenizer's.
        d_model: The width of the residual stream.
        n_layers: The number of transformer blocks, at most 1024.
        n_heads: The number of attention heads.
        context_length: The length of the longest sequence, in tokens.
        d_ff: The hidden width of a dense feed-forward network.
        dropout: The dropout rate at each of the dropout_sites.
        moe: The Mixture-of-Experts feed-forward. If null, the model is dense.
        n_kv_heads: The number of key and value heads, for grouped-query attention. If null, it is n_heads.
        head_dim: The width of an attention head. If null, it is d_model / n_heads.
        qk_norm: Apply RMSNorm to queries and keys, over each head (as in Qwen3) or over the full width (as in
            OLMoE). If null, there is no such norm.
        attention_scale: Attention logits are divided by the square root of this width.
        positions: Whether positions are rotary or a learned embedding.
        rope_theta: The base of the rotary frequencies.
        rotary_fraction: The fraction of each head's channels that is rotated.
        shifted_keys: Whether a key's channels that are not rotated come from the token before it. One layer
            can then copy what followed an earlier occurrence of a token. It needs a rotary_fraction below 1.
        value_embeddings: Whether each layer has a table with a row for each token, which is added to that
            token's values in attention.
        norm: The kind of norm before each attention, each feed-forward and the head.
        norm_eps: The epsilon of the norms.
        final_norm: Whether there is a norm before the head.
        final_norm_eps: The epsilon of the norm before the head. If null, it is norm_eps.
        activation: The feed-forward's activation. A network has three matrices with swiglu, and two with the
            others.
        qkv_bias: Whether queries, keys and values have biases.
        attention_output_bias: Whether attention's output projection has a bias.
        ffn_bias: Whether feed-forward networks and experts have biases.
        head_bias: Whether the logits have a bias.
        tie_embeddings: Whether the head shares the token embedding's weight.
        dropout_sites: Where dropout is applied. expert_output is an expert's output before it is weighted.
        init: How weights are initialised. normal draws them from N(0, init_std), with zero biases. torch uses
            torch's defaults. xavier uses Xavier-uniform for feed-forwards, routers and qkv, N(0, init_std)
            for embeddings, and zero biases.
        init_std: The standard deviation of the weights that init draws from a normal distribution.
        zero_init_outputs: Whether the output projections of attention and feed-forwards start at zero.
        embedding_multiplier: The token embeddings are multiplied by this, as in Granite.
        residual_multiplier: The outputs of attention and feed-forwards are multiplied by this, as in Granite.
        attention_multiplier: Attention logits are multiplied by this, as in Granite. If null, attention_scale
            applies instead.
        logits_scaling: The head's input is divided by this, as in Granite.
        lookup: A table of hashed n-grams, for a dense model or an MoE. If null, there is none.
        parts: Classes of your own in place of the built-in parts.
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
    lookup: LookupConfig | None = None
    parts: PartsConfig = field(default_factory=PartsConfig)
    shifted_keys: bool = False
    value_embeddings: bool = False

    def __post_init__(self) -> None:
        name = "model.arch"
        require_positive(self, name, "vocab_size", "d_model", "n_layers", "n_heads", "context_length", "d_ff")
        require_positive(self, name, "n_kv_heads", "head_dim", "rope_theta", "norm_eps", "final_norm_eps")
        require_positive(self, name, "init_std", *MULTIPLIERS)
        self._check_sizes()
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
        for part in self.parts.chosen():
            require(
                self.moe is not None or part not in MOE_PARTS,
                f"{name}.parts.{part} has no place in a dense model. Set it to null",
            )
        self._check_by_layer()

    def _check_by_layer(self) -> None:
        for layer in self.moe.by_layer if self.moe else ():
            name = f"model.arch.moe.by_layer.{layer}"
            require(
                layer in self.moe_layers,
                f"{name} names no MoE layer. Those are {', '.join(map(str, self.moe_layers))}",
            )
            try:
                self.at_layer(layer)
            except UserError as error:
                raise UserError(f"{name}: {error}") from None

    def _check_sizes(self) -> None:
        name = "model.arch"
        require_at_most(self, name, MAX_LAYERS, "n_layers")
        require_at_most(self, name, MAX_WIDTH, "d_model", "n_heads", "n_kv_heads", "head_dim")
        require_at_most(self, name, MAX_D_FF, "d_ff")
        require_at_most(self, name, MAX_TOKENS, "vocab_size", "context_length")
        if self.moe is None:
            return
        visited = self.moe.expected_experts + self.moe.shared_experts
        if self.moe.d_expert is None:
            require(
                self.d_ff <= MAX_D_EXPERT * visited,
                f"{name}.d_ff ({self.d_ff}) over the {visited:g} experts that a token visits makes an expert "
                f"wider than the limit of {MAX_D_EXPERT:,}. Lower d_ff, or set moe.d_expert",
            )
        else:
            require(
                visited * self.moe.d_expert <= MAX_D_FF,
                f"{name}.moe.d_expert ({self.moe.d_expert}) times the {visited:g} experts that a token "
                f"visits must be at most {MAX_D_FF:,}. Lower d_expert, top_k or shared_experts",
            )

    def check_attention(self) -> None:
        """This is a separate check, because an `MoELayer` on its own has no heads to fit its width."""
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
        require(
            not self.shifted_keys or (self.positions == "rotary" and self.d_rotary < self.d_head),
            f"{name}.shifted_keys needs rotary positions that leave some channels unrotated. "
            f"Set {name}.rotary_fraction=0.5",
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
        first = self.moe.dense_layers + self.moe.every - 1
        return list(range(first, self.n_layers, self.moe.every))

    def at_layer(self, layer: int) -> "Architecture":
        """The architecture as that block sees it, with `moe.by_layer` applied."""
        if self.moe is None or not self.moe.by_layer:
            return self
        return dataclasses.replace(self, moe=self.moe.at_layer(layer))

    @property
    def moe_settings(self) -> list[MoEConfig]:
        """The settings of each of the `moe_layers`."""
        moe = self.moe
        return [] if moe is None else [moe.at_layer(layer) for layer in self.moe_layers]

    @property
    def own_routers(self) -> list[str]:
        """The class paths of the routers that are the user's own."""
        class_paths = dict.fromkeys(moe.router.class_path for moe in self.moe_settings)
        return [each for each in class_paths if each not in FIXED_ROUTERS + VARYING_ROUTERS]

    @property
    def has_own_router(self) -> bool:
        return bool(self.own_routers)

    @property
    def own_classes(self) -> dict[str, str]:
        """Each class path that building the model imports, with the part that it is, such as "router"."""
        parts = {part.class_path: name for name, part in self.parts.chosen().items()}
        return dict.fromkeys(self.own_routers, "router") | parts

    def describe_experts(self) -> str:
        """Words such as "8 experts, top 2", or "4/16 experts, top 2" where the layers differ."""
        settings = self.moe_settings
        if not settings:
            return "dense"
        counts = dict.fromkeys(str(moe.num_experts) for moe in settings)
        choices = dict.fromkeys(moe.describe_choice() for moe in settings)
        return f"{'/'.join(counts)} experts, {' or '.join(choices)}"

    @property
    def d_expert(self) -> int:
        """An expert's hidden width.

        It is rounded to a multiple of 8, which the GPU's grouped products need, if that is within 2% of the
        exact width. Otherwise it is rounded to a whole number.
        """
        assert self.moe is not None
        if self.moe.d_expert is not None:
            return self.moe.d_expert
        exact = self.d_ff / (self.moe.expected_experts + self.moe.shared_experts)
        aligned = 8 * round(exact / 8)
        if abs(aligned - exact) <= TWIN_TOLERANCE * exact:
            return aligned
        return max(1, round(exact))

    def dropout_at(self, site: DropoutSite) -> float:
        return self.dropout if site in self.dropout_sites else 0.0

    def dense_twin(self) -> "Architecture":
        """The dense model of the same depth and width whose feed-forward is as wide as a token's experts."""
        widths: list[float] = [self.d_ff] * self.n_layers
        for layer, moe in zip(self.moe_layers, self.moe_settings, strict=True):
            if moe.d_expert is not None:
                widths[layer] = (moe.expected_experts + moe.shared_experts) * moe.d_expert
        parts = dataclasses.replace(self.parts, moe=None, experts=None)
        return dataclasses.replace(self, moe=None, d_ff=round(sum(widths) / self.n_layers), parts=parts)

    def to_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        if self.moe is not None:  # as JSON and a flag spell them
            values["moe"]["by_layer"] = {
                str(layer): each for layer, each in values["moe"]["by_layer"].items()
            }
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Architecture":
        """A whole model's settings, as a config or a checkpoint holds them."""
        moe = values.get("moe", {})
        if moe is not None:
            router = RouterConfig(**moe.get("router", {}))
            moe = MoEConfig(**{**moe, "router": router})
        lookup = values.get("lookup")
        if lookup is not None:
            lookup = LookupConfig(**lookup)
        parts = PartsConfig.from_dict(values.get("parts"))
        arch = cls(**{**values, "moe": moe, "lookup": lookup, "parts": parts})
        arch.check_attention()
        return arch
