import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_lightning import cli, load
from moe_lightning.data.tokenize.chat_format import chat_prompt
from tests.chatting import chat, save_tokenizer

QUESTION = "What is the capital of France?"


def ask(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat(QUESTION), add_generation_prompt=True, return_dict=False)
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
    return prompt, tokenizer.decode(answer), tokenizer.special_tokens_map, set(tokenizer.all_special_ids)


@pytest.mark.parametrize("eos_token", ["<|im_end|>", "<|endoftext|>"])
def test_a_chat_model_keeps_its_prompt_and_its_answer_through_import_and_export(
    eos_token, theirs, tmp_path, capsys
):
    original, run, exported, again = (
        str(tmp_path / name) for name in ("original", "run", "exported", "again")
    )
    theirs("llama", vocab_size=292).save_pretrained(original)
    save_tokenizer(original, eos_token=eos_token)
    cli.run(["import", original, run])
    cli.run(["export", run, exported])
    prompt, answer, *_ = expected = ask(original)
    assert ask(exported) == expected
    assert prompt.count(290) == 3 and prompt.count(291) == 2
    ends = AutoModelForCausalLM.from_pretrained(exported).generation_config.eos_token_id
    assert ends == {"<|im_end|>": 291, "<|endoftext|>": [291, 0]}[eos_token]

    cli.run(["import", exported, again])  # whose template is in a file of its own
    assert chat_prompt(load(again)[1], QUESTION) == prompt
    capsys.readouterr()
    cli.run(["generate", run, "--chat", f"--prompt={QUESTION}", "--max_new_tokens=6", "--temperature=0"])
    assert capsys.readouterr().out == answer.strip() + "\n"
