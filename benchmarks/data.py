"""Measure `prepare` and the loader: python benchmarks/data.py {speed,subwords,memory,loader,mask} ...

The text is the built-in corpus, repeated to the size asked for. Every `prepare` is a process of its own
with an empty cache, and its time includes start-up.
"""

import argparse
import csv
import functools
import gzip
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from moe_lightning.data.readers.documents import read_source
from moe_lightning.data.sources.listing import list_files
from moe_lightning.data.sources.source import BUILT_IN, Source

MB = 1_000_000
DOCUMENT_CHARACTERS = 1000  # about as long as a TinyStories story

# The least that a script can do with the library: parse each line, encode in batches, and keep no ids.
BARE_TOKENIZERS = """
import itertools, json, sys
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file(sys.argv[2])
with open(sys.argv[1], encoding="utf-8") as file:
    while lines := list(itertools.islice(file, int(sys.argv[3]))):
        tokenizer.encode_batch_fast([json.loads(line)["text"] for line in lines], add_special_tokens=False)
"""
# A child's peak memory counts that of the process it was forked from, so a small process starts it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def documents(megabytes: int) -> Iterator[str]:
    source = Source((BUILT_IN,))
    text = "".join(piece.text for piece in read_source(source, list_files(source), "reading"))
    cuts = [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]
    return itertools.islice(itertools.cycle(cuts), megabytes * MB // DOCUMENT_CHARACTERS)


def write_corpus(folder: Path, suffix: str, megabytes: int) -> Path:
    path = folder / f"{megabytes}{suffix}"
    if suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.table({"text": list(documents(megabytes))})
        pyarrow.parquet.write_table(table, path, row_group_size=1000)
        return path
    open_file = functools.partial(gzip.open, compresslevel=1) if suffix.endswith(".gz") else open
    with open_file(path, "wt", encoding="utf-8") as file:
        if suffix == ".txt":
            file.writelines(documents(megabytes))
        elif suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(["id", "text"])
            writer.writerows(enumerate(documents(megabytes)))
        elif suffix == ".json":
            json.dump([{"text": text} for text in documents(megabytes)], file)
        else:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(megabytes))
    return path


def measure(folder: Path, *arguments: object, checkout: Path | None = None) -> tuple[float, float]:
    """The seconds and peak megabytes of a Python process. `-m` finds the package in `checkout` first."""
    cache = folder / "cache"
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    environment = {**os.environ, "MOE_LIGHTNING_CACHE": str(cache)}
    seconds, peak = map(float, subprocess.check_output(command, env=environment, cwd=checkout).split())
    shutil.rmtree(cache, ignore_errors=True)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return seconds, peak * unit_bytes / MB


def prepare(
    folder: Path, corpus: Path, tokenizer: object, checkout: Path | None = None
) -> tuple[float, float]:
    flags = f"--data.source={corpus}", f"--data.tokenizer={tokenizer}"
    return measure(folder, "-m", "moe_lightning", "prepare", *flags, checkout=checkout)


def speed(folder: Path, args: argparse.Namespace) -> None:
    for suffix in args.formats or (".txt", ".jsonl", ".jsonl.gz", ".json", ".csv", ".parquet"):
        corpus = write_corpus(folder, suffix, 100)
        for tokenizer in args.tokenizers:
            ours = []
            theirs = []
            for _ in range(args.repeats):
                ours.append(prepare(folder, corpus, tokenizer)[0])
                if args.against:
                    theirs.append(prepare(folder, corpus, tokenizer, args.against)[0])
            seconds = statistics.median(ours)
            line = f"{suffix:10} {tokenizer}  {100 / seconds:5.1f} MB/s"
            if theirs:
                line += f", in {seconds / statistics.median(theirs):.2f} times the other's time"
            print(line, flush=True)
        corpus.unlink()


def subwords(folder: Path, args: argparse.Namespace) -> None:
    from moe_lightning.data.tokenize.loading import load_tokenizer

    tokenizer = folder / "tokenizer.json"
    load_tokenizer("openai-community/gpt2").to_backend().save(str(tokenizer))
    corpus = write_corpus(folder, ".jsonl", 20)
    times: dict[str, list[float]] = {}
    for _ in range(args.repeats):
        times.setdefault("prepare", []).append(prepare(folder, corpus, tokenizer)[0])
        for batch in (500, 5000):
            seconds, _ = measure(folder, "-c", BARE_TOKENIZERS, corpus, tokenizer, batch)
            times.setdefault(f"bare, batches of {batch}", []).append(seconds)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"{name:22} {seconds:5.2f} s  {20 / seconds:5.2f} MB/s")
    print(f"prepare takes {medians.pop('prepare') / min(medians.values()):.2f} times the faster bare run")


def memory(folder: Path, args: argparse.Namespace) -> None:
    for suffix in args.formats or (".txt", ".jsonl"):
        peaks = []
        for megabytes in (100, 1000):
            corpus = write_corpus(folder, suffix, megabytes)
            peaks.append(prepare(folder, corpus, "char")[1])
            corpus.unlink()
        small, large = peaks
        print(f"{suffix:10} {small:.1f} MB at 100 MB, {large:.1f} MB at 1 GB: {large / small:.2f} times")


def loader(folder: Path, args: argparse.Namespace) -> None:
    from moe_lightning.data.datamodule import CorpusDataModule

    run = folder / "run"
    fit = "fit", "--config=characters", f"--run_dir={run}", "--trainer.max_steps=40"
    measure(folder, "-m", "moe_lightning", *fit)
    summary = json.loads((run / "summary.json").read_bytes())
    config = yaml.safe_load((run / "config.yaml").read_bytes())
    step = summary["train_seconds"] / summary["steps"]
    print(f"training step    {1000 * step:7.2f} ms")
    os.environ["MOE_LIGHTNING_CACHE"] = str(folder / "cache")
    for name, changes in {"store": {}, "stream, byte": {"stream": True, "tokenizer": "byte"}}.items():
        data = CorpusDataModule(**{**config["data"], **changes})
        data.bind(context_length=config["model"]["arch"]["context_length"], seed=0)
        data.setup("fit")
        start = time.perf_counter()
        for batch in itertools.islice(data.train_dataloader(), 2000):
            data.on_before_batch_transfer(batch, 0)
        seconds = (time.perf_counter() - start) / 2000
        print(f"{name:16} {1000 * seconds:7.2f} ms a batch, {seconds / step:.2%} of a step")


def mask(folder: Path, args: argparse.Namespace) -> None:
    """A forward and backward pass in the shape of `characters`, with and without `document_ids` in turns."""
    import torch

    from moe_lightning import Architecture, CausalLM, MoEConfig

    for context in (128, 1024):
        arch = Architecture(
            257, 64, 2, 2, context, d_ff=256, qk_norm="head", moe=MoEConfig(num_experts=8, top_k=2)
        )
        model = CausalLM(arch, seed=0)
        ids = torch.randint(257, (4096 // context, context))
        numbers = (torch.arange(context) // 100).expand_as(ids)
        times: list[list[float]] = [[], []]
        for _ in range(5 * args.repeats):
            for seconds, document_ids in zip(times, (None, numbers), strict=True):
                start = time.perf_counter()
                model(ids, document_ids=document_ids).logits.logsumexp(-1).mean().backward()
                seconds.append(time.perf_counter() - start)
        plain, masked = map(statistics.median, times)
        print(
            f"context {context:4}  {1000 * plain:6.1f} ms, and {masked / plain:.2f} times that with the mask"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, subwords, memory, loader, mask)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--repeats", type=int, default=3, help="Report the median of this many runs.")
    parser.add_argument("--formats", nargs="+", metavar="SUFFIX", help="Such as .txt or .jsonl.gz.")
    parser.add_argument("--tokenizers", nargs="+", default=["char", "byte"], help="For speed.")
    parser.add_argument(
        "--against", type=Path, help="Another checkout, which speed times in turns with this."
    )
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), args)
