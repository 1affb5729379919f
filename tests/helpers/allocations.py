"""Measuring the memory that a call allocates, whatever earlier tests have left in this process."""

import gc
import multiprocessing
import tracemalloc
from typing import NamedTuple


class Allocations(NamedTuple):
    kept: int
    """The bytes that are still in use after the call, with its result."""
    peak: int


def _trace(function, argument):
    tracemalloc.start()
    _result = function(argument)
    gc.collect()
    sizes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return sizes


def _trace_each(function, arguments, pipe):
    gc.freeze()
    pipe.send([_trace(function, argument) for argument in arguments])


def allocations(function, first, second):
    """What `function` allocates for either of two arguments that are alike and share no cache.

    tracemalloc counts all threads, so the calls run in a fork, which has no others. It also counts
    late imports, and the interpreter's table of interned strings, which is replaced when it is
    full. Those fall on only one of the calls, so the lesser one counts.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_trace_each, args=(function, (first, second), sender)
    )
    process.start()
    sender.close()
    kept, peaks = zip(*receiver.recv(), strict=True)
    process.join()
    return Allocations(min(kept), min(peaks))
