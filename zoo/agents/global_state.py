"""What a whole process shares: its random generators, as data, and torch's thread count."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture_generators() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    on_cuda = torch.cuda.is_initialized()
    return {
        "python": [version, np.array(words, dtype=np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
        "cuda": [state.numpy() for state in torch.cuda.get_rng_state_all()] if on_cuda else [],
    }


def restore_generators(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["torch"]))
    for device, cuda_state in zip(range(torch.cuda.device_count()), state["cuda"], strict=False):
        torch.cuda.set_rng_state(torch.tensor(cuda_state), device)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def fork_generators(seed: int) -> Iterator[None]:
    """Seed the generators for the block, and put them back afterwards as if it had never run."""
    state = capture_generators()
    seed_generators(seed)
    try:
        yield
    finally:
        restore_generators(state)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """None keeps the present count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(count or threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
