"""Small random models of transformers' families."""
# ruff: noqa: C408

import torch
import transformers

from moe_lightning.data.tokenize.tokenizers import ByteTokenizer
from moe_lightning.pretrained.files import model_class

SMALL = {
    **dict(vocab_size=257, hidden_size=32, intermediate_size=32, num_hidden_layers=2, initializer_range=0.2),
    **dict(num_attention_heads=4, num_key_value_heads=4, max_position_embeddings=1024, pad_token_id=None),
}
TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
GROUPED = dict(TOP_2, n_routed_experts=6, n_group=2, topk_group=1, first_k_dense_replace=1)
LINEAR = dict(
    **dict(TOP_2, num_experts=6, head_dim=8, shared_expert_intermediate_size=16),
    **dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2),
    layer_types=["linear_attention", "full_attention"],
)
FAMILIES = {
    "granitemoe": dict(num_local_experts=6, num_experts_per_tok=2, logits_scaling=2, residual_multiplier=0.5),
    "olmoe": dict(num_experts=6, num_experts_per_tok=1),
    "glm4_moe": dict(GROUPED, head_dim=8),
    "gpt_oss": dict(num_local_experts=6, num_experts_per_tok=2, head_dim=8, sliding_window=4),
    "deepseek_v3": GROUPED | LATENT,
    "qwen3_next": LINEAR,
    "jamba": dict(num_experts=6, attn_layer_period=2, attn_layer_offset=1, mamba_d_state=4),
    "phimoe": dict(num_local_experts=6),
    "longcat_flash": dict(
        LATENT, head_dim=8, num_layers=1, n_routed_experts=6, zero_expert_num=3, moe_topk=2,
        expert_ffn_hidden_size=16, ffn_hidden_size=32,
    ),
    "nemotron_h": dict(
        TOP_2, n_routed_experts=6, head_dim=8, layers_block_type=["mamba", "moe"], mamba_num_heads=8,
        mamba_head_dim=8, ssm_state_size=8, chunk_size=8, moe_shared_expert_intermediate_size=16,
    ),
    "gemma4_text": dict(
        enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=16, head_dim=8,
        global_head_dim=8, hidden_size_per_layer_input=0, pad_token_id=0,
    ),
    "qwen3_5_moe": dict(  # it takes pictures too
        text_config=SMALL | LINEAR,
        vision_config=dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=32),
    ),
}  # fmt: skip


def build(model_type, **settings):
    own = FAMILIES.get(model_type, {})
    config = transformers.AutoConfig.for_model(
        model_type, **(own if "text_config" in own else SMALL | own) | settings
    )
    torch.manual_seed(0)
    model = model_class(config)(config).eval()
    for name, weight in model.named_parameters():
        if ".gate." in name or ".router." in name:  # some start at 0
            weight.data += 0.3 * torch.randn_like(weight)
    return model


def save(model, folder):
    model.save_pretrained(folder)
    ByteTokenizer().to_backend().save(str(folder / "tokenizer.json"))
    return folder
