"""Random state as a pure function of the run's seed and a label, so that it never has to be saved."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(seed: int, *label: object) -> int:
    """A seed of 63 bits for the stream that `label` names, such as ("attention", 3)."""
    digest = hashlib.blake2b(repr((seed, *label)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def seeded(seed: int, *label: object) -> Iterator[None]:
    """Draw on the CPU from the stream of `label`, and leave the caller's stream where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, *label))
        yield
