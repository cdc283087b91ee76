"""Rewards for tests. A random model earns nothing from the built-in ones, so none of its groups is live."""

import os
import zlib

SEEDED = {"reward.custom": "tests.rewards:seeded"}


def seeded(response, row):
    return zlib.crc32(response.text.encode()) % 100 / 100


def score_even_answers(response, row):
    return seeded(response, row) * (int(row.answer) % 2 == 0)


def score_with_offset(response, row):
    """A test controls it through the environment, and makes it raise with a value that is no number."""
    return seeded(response, row) + float(os.environ.get("TEST_REWARD_OFFSET", 0))
