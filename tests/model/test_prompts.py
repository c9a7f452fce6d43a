"""A prompt that ends in a space, which a subword tokenizer would join to the next word."""

from moe_lightning import Architecture, CausalLM
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, train_bpe
from moe_lightning.inference.sampling import SamplingSettings, encode_prompts, sample


def test_after_a_last_space_a_whole_word_can_follow_and_the_space_is_kept():
    tokenizer = train_bpe(["import os, sys\nimport sys, os\n" * 50], 270)
    model = CausalLM(Architecture(tokenizer.vocab_size, 16, 1, 2, context_length=10, d_ff=32), seed=0)
    settings = SamplingSettings(prompts=["import ", "import"], num_samples=60, max_new_tokens=1)
    samples = sample(model, tokenizer, encode_prompts(tokenizer, settings), settings)
    spaced, bare = samples[:60], samples[60:]
    assert all(text.startswith("import ") for text in spaced)
    assert {"import os", "import sys"} <= set(spaced)
    assert not all(text.startswith("import ") for text in bare)


def test_where_a_space_is_always_a_token_of_its_own_the_prompt_stays_whole():
    (prompt,) = encode_prompts(ByteTokenizer(), SamplingSettings(prompts=["a "]))
    assert prompt.ids == [97, 32] and not prompt.first_ids
