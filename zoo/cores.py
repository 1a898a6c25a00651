"""The processor cores that a run may use."""

import os


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(threads: int | None = None) -> int:
    """How many this process is allowed on, or fewer if `--num-threads` says so."""
    cores = len(allowed_cores())
    return min(threads, cores) if threads and threads > 0 else cores
