"""Fingerprints that tell whether a stored run, evaluation or study was made from the same rows."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from .records import Example

_HASHING_THREADS = 8


def compute_rows_fingerprint(examples: Iterable[Example]) -> str:
    """Changes with the rows' order, cells and image contents, but not with file names or locations."""
    return combine_row_digests(compute_row_digests(examples))


def compute_row_digests(examples: Iterable[Example]) -> list[bytes]:
    examples = list(examples)
    image_digests = compute_file_digests(path for example in examples for path in example.images)

    def compute_digest(example: Example) -> bytes:
        fields = (
            [image_digests[path] for path in example.images],
            [tuple(message) for message in example.get_messages()],
            example.is_conversation,
            example.answers,
            example.label,
            example.response,
            example.regions,
            sorted(example.columns.items()),
        )
        return hashlib.sha256(ascii(fields).encode()).digest()

    return list(map(compute_digest, examples))


def combine_row_digests(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


def compute_file_digests(paths: Iterable[Path]) -> dict[Path, bytes | None]:
    """A digest of each distinct file, or None for a file that cannot be read."""
    distinct = list(dict.fromkeys(paths))
    thread_count = min(_HASHING_THREADS, len(os.sched_getaffinity(0)))
    # One task per thread: a future for each small file would cost more than hashing it.
    shards = [distinct[index::thread_count] for index in range(thread_count)]
    with ThreadPoolExecutor(thread_count, "pointrft-hash") as pool:
        results = pool.map(lambda shard: [(path, _hash_file(path)) for path in shard], shards)
        return dict(pair for result in results for pair in result)


def compute_rows_fingerprint_v1(examples: Iterable[Example]) -> str:
    """The fingerprint in files of format version 1. It covers image names, not image contents."""
    digest = hashlib.sha256()
    for example in examples:
        names = [path.name for path in example.images]
        digest.update(
            repr((names, example.question, example.answer, example.response, example.regions)).encode()
        )
    return digest.hexdigest()


def _hash_file(path: Path) -> bytes | None:
    try:
        # XXH3 is much faster than SHA-256, and only accidental collisions matter here.
        return xxhash.xxh3_128_digest(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError):
        return None
