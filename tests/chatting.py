"""A small tokenizer with a chat template, saved as transformers would find it."""

import json
from pathlib import Path

from moe_lightning.data.tokenize.tokenizers import train_bpe

CHATML = (
    "{% for message in messages %}"
    "{% if loop.first and message.role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content | trim + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tokenizer(folder, template=CHATML, eos_token="<|im_end|>"):
    backend = train_bpe(
        ["system user assistant What is the capital of France? It is Paris."], 290
    ).to_backend()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": template,
        "bos_token": {"__type": "AddedToken", "content": "<|im_start|>"},
        "eos_token": eos_token,
        "pad_token": "<|endoftext|>",
        "additional_special_tokens": ["<|im_start|>", "<|im_end|>"],
    }
    Path(folder).mkdir(exist_ok=True)
    backend.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
