"""Random state as a pure function of the run's seed and a place, so that it never has to be saved."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(seed: int, *place: object) -> int:
    digest = hashlib.blake2b(repr((seed, *place)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def seeded(seed: int, *place: object) -> Iterator[None]:
    """Draw on the CPU from the stream of `place`, and leave the caller's stream where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, *place))
        yield
