import dataclasses
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from moe_lightning import Architecture, LanguageModelModule
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.tokenize.tokenizers import CharTokenizer
from moe_lightning.data.windows import Mixer, TrainingWindows, permute
from moe_lightning.errors import SetupWarning, UserError

# Each character is new, so a token's id is its position.
COUNTING = "".join(map(chr, range(0x4E00, 0x4E00 + 1000)))


def rows(data, batches):
    return torch.cat([batch["input_ids"] for batch in islice(data.train_dataloader(), batches)])


def targets(data):
    return [
        token
        for batch in data.val_dataloader()
        for token in batch["targets"].flatten().tolist()
        if token != -100
    ]


@pytest.fixture
def counting(write, module):
    write("count.txt", COUNTING)
    return lambda **settings: module("count.txt", separator="", holdout="tail", **settings)


def test_each_pass_covers_the_training_part_once_in_a_new_order_at_a_new_offset(counting):
    data = counting(batch_size=58)  # the windows of one pass: 900 tokens in tiles of 16, and both ends
    passes = list(islice(data.train_dataloader(), 8))
    for batch in passes:
        assert batch["input_ids"].dtype == torch.int64 and torch.equal(
            batch["targets"], batch["input_ids"] + 1
        )
        seen = Counter(batch["targets"].flatten().tolist())
        assert sorted(seen) == list(range(1, 900))
        assert all(seen[token] == 1 for token in range(17, 884))
    assert len({tuple(batch["input_ids"][:, 0].argsort().tolist()) for batch in passes}) == 8
    assert len({int(batch["input_ids"][:, 0].median()) % 16 for batch in passes}) > 3


def test_a_periodic_text_is_seen_at_every_phase(write, module):
    data = module(
        write("a.txt", COUNTING[:70] * 100), context=64, batch_size=16, separator="", holdout="tail"
    )
    starts = Counter(rows(data, 301)[:, 0].tolist())
    assert len(starts) == 70 and min(starts.values()) > 30


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 1000])
def test_the_shuffle_is_a_permutation(count):
    indices = np.arange(count, dtype=np.uint64)
    assert sorted(permute(indices, count, np.full_like(indices, 7))) == list(range(count))


def test_the_order_of_windows_never_changes():
    """A checkpoint stores only the number of its next window."""
    windows = TrainingWindows([np.arange(1000), np.arange(5000, 5100)], [0.75, 0.25], 8, 3)
    first_tokens = windows.take([0, 1, 2, 3, 4, 5, 10**12])[:, 0]
    assert first_tokens.tolist() == [5011, 601, 265, 873, 5083, 761, 5058]


@pytest.mark.parametrize("mixed", [False, True])
def test_window_n_depends_on_the_seed_and_n_alone(mixed, write, module, as_process):
    write("a.txt", COUNTING), write("b.txt", COUNTING[::-1])
    source = {"a.txt": 2, "b.txt": 1} if mixed else "a.txt"
    whole = rows(module(source, batch_size=120), 1)
    assert not torch.equal(whole, rows(module(source, batch_size=120, seed=1), 1))
    for rank, workers in (0, 0), (1, 2):
        data = as_process(module(source, batch_size=5, num_workers=workers), rank, 2)
        data.load_state_dict({"start_window": 20})
        assert torch.equal(rows(data, 10), whole[20:].view(10, 2, 5, -1)[:, rank].flatten(0, 1))


def test_loaders_are_endless_and_leave_the_global_random_state_alone(counting):
    data = counting(num_workers=1)
    before = torch.get_rng_state()
    rows(data, 3), targets(data)
    assert torch.equal(before, torch.get_rng_state()) and data.state_dict() == {}
    with pytest.raises(TypeError):
        len(data.train_dataloader())


def test_a_mixer_keeps_to_the_shares_and_skips_no_turn_of_a_source():
    shares = [0.001, 0.7, 0.299]
    turns = list(map(Mixer(shares), range(5000)))
    for source, share in enumerate(shares):
        own = [index for chosen, index in turns if chosen == source]
        assert own == list(range(len(own))) and abs(len(own) - 5000 * share) <= 2


def test_a_mix_is_sampled_by_weight_and_validated_by_source(write, module):
    write("a.txt", "a" * 9000), write("b.csv", f"x,y\n{'b' * 5000},{'c' * 500}\n")
    mix = {"a.txt": 1, "bees": {"source": "b.csv", "weight": 3, "text_field": "x"}}
    data = module(mix, batch_size=40, val_tokens=400, separator="", holdout="tail")
    assert rows(data, 1)[:, 0].bincount().tolist() == [10, 30] and data.val_names == ["a.txt", "bees"]
    [batch] = data.val_dataloader()
    kept = batch["targets"] != -100
    assert torch.equal(batch["targets"][kept], batch["source"][:, None].expand_as(kept)[kept])
    assert batch["targets"][kept].bincount().tolist() == [100, 300]


def test_the_hash_follows_every_source(write, module):
    hashes = set()
    for other in ("first text " * 9, "second text " * 9):
        write("a.txt", COUNTING), write("b.txt", other)
        hashes |= {
            module({"a.txt": 1, "b.txt": 1}).data_sha256,
            module(["a.txt", write("c.txt", "more")], val_source="b.txt").data_sha256,
        }
    assert len(hashes) == 4


@pytest.mark.parametrize(("val_tokens", "count"), [(None, 99), (1000, 99), (40, 40)])
@pytest.mark.parametrize(("batch_size", "world_size"), [(1, 1), (4, 2), (32, 3)])
def test_validation_counts_each_token_once_on_any_layout(
    val_tokens, count, batch_size, world_size, counting, as_process
):
    expected = targets(counting(val_tokens=val_tokens))
    assert len(set(expected)) == len(expected) == count and min(expected) == 901 and max(expected) > 970
    processes = [
        as_process(counting(val_tokens=val_tokens, batch_size=batch_size), rank, world_size)
        for rank in range(world_size)
    ]
    assert sorted(token for data in processes for token in targets(data)) == expected
    assert len({len(list(data.val_dataloader())) for data in processes}) == 1
    assert sum(batch["bytes"].sum() for data in processes for batch in data.val_dataloader()) == 3 * count


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_validating_a_whole_source_counts_its_bytes(tokenizer, write, module, prose):
    text = "\n" + prose(300)
    write("a.txt", text)
    given = module("a.txt", tokenizer=tokenizer, bpe_vocab_size=270).text_tokenizer
    data = module("a.txt", context=5000, stage="validate", given=given, val_fraction=1.0)
    [batch] = data.val_dataloader()
    assert data.text_tokenizer is given and targets(data) == [*given.encode(text)[1:], given.eot_id]
    assert batch["bytes"].sum() == len(given.decode(given.encode(text)[1:]).encode())


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, r"a\.txt is empty"),
        ("", {"tokenizer": "bpe"}, r"a\.txt is empty"),
        ("", {"tokenizer": "byte", "stream": True}, r"a\.txt is empty"),
        ("short", {}, r"a\.txt is shorter than the context"),
        ("short", {"tokenizer": "byte", "stream": True}, r"a\.txt is shorter than the context"),
        ("long enough " * 9, {"val_fraction": 1.0}, "nothing to train on"),
        ("long enough " * 9, {"stream": True}, r"--data\.tokenizer to byte"),
        ("long enough " * 9, {"given": CharTokenizer("long")}, r"a\.txt: .* no token for ' '"),
        ("long" * 9, {"given": CharTokenizer("long", eot=False)}, r"--data\.separator"),
    ],
)
def test_a_corpus_that_cannot_be_trained_on_is_refused(text, settings, message, write, module):
    with pytest.raises(UserError, match=message):
        module(write("a.txt", text), **settings)


def test_a_corpus_of_one_window_trains(write, module):
    data = module(
        write("a.txt", COUNTING[:17]), val_source=write("b.txt", COUNTING[:17]), separator="", batch_size=3
    )
    assert rows(data, 2).tolist() == [list(range(16))] * 6


def test_lightnings_parser_knows_and_documents_the_settings():
    parser = LightningArgumentParser()
    parser.add_lightning_class_args(CorpusDataModule, "data")
    config = parser.parse_args(["--data.source={a.txt: 3, b.txt: 1}", "--data.separator=\n"])
    data = parser.instantiate(config).data
    assert (data.source, data.separator, data.batch_size) == ({"a.txt": 3, "b.txt": 1}, "\n", 32)
    assert "Windows in a batch" in " ".join(parser.format_help().split())


class Subclass(CorpusDataModule):
    def __init__(self, extra: int = 1, **kwargs):
        super().__init__(**kwargs)
        self.extra = extra


def test_a_subclass_that_passes_its_arguments_on_has_the_settings_too():
    parser = LightningArgumentParser()
    parser.add_lightning_class_args(Subclass, "data")
    data = parser.instantiate(parser.parse_args(["--data.extra=2", "--data.batch_size=3"])).data
    assert (data.extra, data.batch_size) == (2, 3)


def test_an_attribute_can_be_assigned_and_the_settings_object_cannot(write):
    data = CorpusDataModule(batch_size=2)
    data.source = write("a.txt", "ab" * 99)
    data.bind(context_length=4, seed=0)
    data.setup("fit")
    assert data.val_names == ["a.txt"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.data_settings.batch_size = 3


def fit_two_steps(module, data):
    """The text of the batches."""
    seen = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(data.text_tokenizer.decode(batch["input_ids"].flatten()))

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    Trainer(max_steps=2, accelerator="cpu", callbacks=[Watch()], **quiet).fit(module, data)
    return seen


def new_module():
    arch = Architecture(d_model=4, n_layers=1, n_heads=1, d_ff=8, context_length=8, moe=None)
    return LanguageModelModule(arch, seed=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_fit_goes_on_in_the_text_and_a_new_module_starts_again(stream, write, prose):
    data = CorpusDataModule(source=write("a.txt", prose(900)), batch_size=2, stream=stream, tokenizer="byte")
    module = new_module()
    first, second = fit_two_steps(module, data), fit_two_steps(module, data)
    assert len({*first, *second}) == 4
    assert fit_two_steps(new_module(), data) == first


def test_a_datamodule_that_is_used_again_reads_its_source_as_it_is_now(write, prose):
    data = CorpusDataModule(source=write("a.txt", prose(900)), batch_size=2)
    fit_two_steps(new_module(), data)
    data.source = write("b.txt", COUNTING)
    assert set("".join(fit_two_steps(new_module(), data)).replace("<|endoftext|>", "")) <= set(COUNTING)
    write("b.txt", prose(900).upper())
    assert "".join(fit_two_steps(new_module(), data)).isupper()


def test_a_trainer_of_ones_own_trains_without_validation_on_a_text_that_only_repeats_itself(write):
    data = CorpusDataModule(source=write("a.txt", "one two three " * 200), batch_size=2)
    module = new_module()
    with pytest.warns(SetupWarning, match="without validation.*only repeats"):
        assert len(fit_two_steps(module, data)) == 2
    assert "val/loss" not in module.trainer.callback_metrics
