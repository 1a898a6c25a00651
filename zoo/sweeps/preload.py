"""Importing this loads what every run needs, in a process that then forks the workers, so that they share it."""

import gc
import importlib
from contextlib import suppress

from zoo.cores import without_collecting

with without_collecting():  # these imports make a million objects and no garbage
    for module in ("zoo.sweeps.work", "zoo.training.prepare.fresh", "torch._dynamo", "zoo.fast.dispatch"):
        with suppress(Exception):  # a run says what is wrong, or does without the fast engine
            importlib.import_module(module)
    gc.freeze()
