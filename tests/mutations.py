"""Seeded mutation fuzzing of file readers. RLSEG_TEST_MUTATIONS=100 runs 100 times as many."""

import faulthandler
import os
import random
import re
import sys
import tracemalloc

from rlseg import UserError

MUTATION_MULTIPLIER = int(os.environ.get("RLSEG_TEST_MUTATIONS", 1))
MAX_BYTES = 100e6
TIMEOUT_SECONDS = 60
_TOKEN = re.compile(rb'"[^"\n]{0,40}"|[\w.-]{1,40}')
_REPLACEMENT_TOKENS = [
    b"null",
    b"true",
    b'"x"',
    b"[]",
    b"{}",
    b"-1",
    b"0",
    b"1e999",
    b"NaN",
    b"9" * 30,
    b"",
]


def generate_mutations(sample, count, focus_range=None):
    """Yields mutated copies of `sample`. Half of the offsets are drawn from `focus_range`, if any."""
    rng = random.Random(0)
    for _ in range(count * MUTATION_MULTIPLIER):
        data = bytearray(sample)
        offset = rng.choice(focus_range if focus_range and rng.random() < 0.5 else range(len(data)))
        span = slice(offset, offset + rng.randint(1, 16))
        match rng.randrange(7):
            case 0:
                data[offset] ^= 1 << rng.randrange(8)
            case 1 | 2:
                data[offset] = rng.randrange(256)
            case 3:
                del data[span if rng.random() < 0.7 else slice(offset, None)]
            case 4:
                data[offset:offset] = data[span] if rng.random() < 0.5 else rng.randbytes(3)
            case _:
                if token := _TOKEN.search(data, offset):
                    data[token.start() : token.end()] = rng.choice(_REPLACEMENT_TOKENS)
        yield bytes(data)


def read_mutated_files(path, read, count, focus_range=None):
    """Writes each mutation of `path` over it, and yields `read(path)` unless that is a UserError.

    Any other error, a hang or a large allocation fails the test.
    """
    sample = path.read_bytes()
    for index, data in enumerate(generate_mutations(sample, count, focus_range)):
        path.write_bytes(data)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
        tracemalloc.start()
        try:
            results = [read(path)]
        except UserError:
            results = []
        finally:
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            faulthandler.cancel_dump_traceback_later()
        assert peak_bytes < MAX_BYTES, (
            f"mutation {index} of {path.name} allocated {peak_bytes:,} bytes"
        )
        yield from results
    path.write_bytes(sample)
