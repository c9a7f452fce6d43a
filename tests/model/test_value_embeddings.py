import dataclasses

import pytest
import torch

from moe_lightning import Architecture, CausalLM, UserError
from moe_lightning.convert.exporting import to_transformers
from moe_lightning.model.accounting import measure
from moe_lightning.model.context import KVCache

PLAIN = Architecture(50, d_model=32, n_layers=2, n_heads=4, n_kv_heads=2, context_length=12, init="torch")
ARCH = dataclasses.replace(PLAIN, value_embeddings=True)
IDS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_it_computes_what_the_example_part_does_also_with_a_cache(backend):
    model = CausalLM(ARCH, backend, seed=0).eval()
    parts = {"attention": "examples.value_embeddings.ValueEmbeddings"}
    example = CausalLM(Architecture.from_dict({**PLAIN.to_dict(), "parts": parts}), "reference").eval()
    weights = model.state_dict()
    example.load_state_dict({name.replace("value_embedding", "table"): weights[name] for name in weights})
    with torch.no_grad():
        expected = example(IDS).logits
        torch.testing.assert_close(model(IDS).logits, expected)
        cache = KVCache(12)
        steps = [model(part, cache=cache).logits for part in IDS.split([4, *[1] * 8], dim=1)]
        torch.testing.assert_close(torch.cat(steps, dim=1), expected)


def test_a_token_reads_one_row_in_each_layer():
    plain = measure(PLAIN)
    size = measure(ARCH)
    assert size.total_parameters - plain.total_parameters == 2 * 50 * 16
    assert size.active_parameters - plain.active_parameters == 2 * 16
    assert size.flops_per_token == plain.flops_per_token


def test_it_does_not_export():
    with pytest.raises(UserError, match="value_embeddings"):
        to_transformers(CausalLM(ARCH))
