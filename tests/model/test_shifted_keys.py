import pytest
import torch

from moe_lightning import Architecture, CausalLM, UserError
from moe_lightning.convert.exporting import to_transformers
from moe_lightning.model.context import KVCache

SETTINGS = {
    "d_model": 32,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "context_length": 12,
    "init": "torch",
}
ARCH = Architecture(50, **SETTINGS, rotary_fraction=0.5, shifted_keys=True, qk_norm="head")
IDS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))


def test_only_the_unrotated_half_of_each_key_comes_from_the_token_before():
    model = CausalLM(ARCH, "reference", seed=0)
    attention = model.blocks[0].attention
    seen = []
    attention.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs))
    model(IDS)
    x, context = seen
    plain = attention.qkv(x)
    expected = plain.clone()
    for channels in (slice(36, 40), slice(44, 48)):  # after 32 of queries, each key has 8
        expected[:, 0, channels] = 0
        expected[:, 1:, channels] = plain[:, :-1, channels]
    torch.testing.assert_close(attention.project(x, context), expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_token_sees_no_later_one_and_no_other_document_and_the_same_with_a_cache(backend):
    model = CausalLM(ARCH, backend, seed=0).eval()
    documents = torch.tensor([[0] * 5 + [1] * 7] * 2)
    with torch.no_grad():
        reference = CausalLM(ARCH, "reference", seed=0).eval()
        alone = torch.cat([reference(part).logits for part in IDS.split([5, 7], dim=1)], dim=1)
        torch.testing.assert_close(model(IDS, document_ids=documents).logits, alone)
        cache = KVCache(12)
        steps = [model(part, cache=cache).logits for part in IDS.split([4, *[1] * 8], dim=1)]
        torch.testing.assert_close(torch.cat(steps, dim=1), reference(IDS).logits)


def test_it_is_refused_where_it_cannot_act():
    with pytest.raises(UserError, match=r"rotary_fraction=0\.5"):
        CausalLM(Architecture(50, **SETTINGS, shifted_keys=True))
    with pytest.raises(UserError, match="shifted_keys"):
        to_transformers(CausalLM(ARCH))
