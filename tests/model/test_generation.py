import pytest
import torch

from moe_lightning import Architecture, CausalLM, UserError, generate
from moe_lightning.model.attention import KVCache
from moe_lightning.model.generation import sample


@pytest.fixture(
    params=[{}, {"positions": "learned", "norm": "layernorm"}, {"n_kv_heads": 2, "qk_norm": "head"}]
)
def model(request):
    arch = Architecture(30, 16, 2, 4, context_length=10, d_ff=32, init="torch", **request.param)
    return CausalLM(arch, seed=0).eval()


@torch.no_grad()
def test_cached_logits_equal_the_full_pass(model):
    ids, cache = torch.randint(30, (2, 10)), KVCache(10)
    pieces = [model(piece, cache=cache).logits for piece in ids.split([4, 1, 3, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids).logits, rtol=1e-5, atol=1e-5)


def test_a_left_padded_prompt_has_the_logits_it_has_alone(model):
    ids = torch.randint(30, (2, 8))
    mask = torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    padded = model(ids, mask, positions=(mask.cumsum(-1) - 1).clamp(min=0)).logits
    assert padded.isfinite().all()
    torch.testing.assert_close(padded[1:, 3:], model(ids[1:, 3:]).logits, rtol=1e-5, atol=1e-5)


def test_a_batch_past_the_context_equals_a_plain_sliding_window(model):
    prompts = [[1], [4, 5, 6, 7], [3, 9] * 3]
    expected = []
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(15):
            tokens.append(int(model(torch.tensor([tokens[-10:]])).logits[0, -1].argmax()))
        expected.append(tokens[len(prompt) :])
    assert generate(model, prompts, 15, temperature=0) == expected
    assert generate(model, prompts, 15, temperature=0, use_cache=False) == expected
    assert generate(model, [prompts[1] + expected[1][:9]], 6, temperature=0) == [expected[1][9:]]


def test_the_seed_decides_the_sample_and_the_stop_token_ends_it(model):
    (tokens,) = generate(model, [[1]], 20, seed=1)
    assert [tokens] == generate(model, [[1]], 20, seed=1) != generate(model, [[1]], 20, seed=2)
    assert generate(model, [[1]], 20, seed=1, stop_id=tokens[5]) == [tokens[: tokens.index(tokens[5])]]


@pytest.mark.parametrize(
    "temperature, top_k, top_p, expected",
    [
        (1.0, None, None, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, None, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1.0, 2, None, [0, 4 / 7, 0, 3 / 7]),
        (1.0, None, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1.0, None, 0.01, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_filtered_distribution(temperature, top_k, top_p, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20_000, 4)
    drawn = sample(logits, temperature, top_k, top_p, torch.Generator().manual_seed(0))
    assert (drawn.bincount(minlength=4) / 20_000).tolist() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("option", [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"max_new_tokens": -1}])
def test_a_sampling_option_out_of_range_is_named(option):
    with pytest.raises(UserError, match=next(iter(option))):
        generate(CausalLM(Architecture(8, 8, 1, 1)), [[1]], **option)
