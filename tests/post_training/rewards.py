"""Reward functions of a user's, for tests that start processes."""

import math
import os


def letters(prompts, completions, **columns):
    """The share of a completion's characters that are the record's letter, and a little for each low one."""
    pairs = zip(completions, columns["letter"], strict=True)
    return [
        text.count(letter) / 4 + sum(character < "\x80" for character in text) / 40 for text, letter in pairs
    ]


def fragile(prompts, completions, **columns):
    """Fails on one prompt, as $FRAGILE says: `what prompt`."""
    what, _, prompt = os.environ.get("FRAGILE", "").partition(" ")
    if what == "raise" and prompt in prompts:
        raise KeyError("the planted bug")
    rewards = letters(prompts, completions, **columns)
    return [
        math.nan if what == "nan" and each == prompt else reward
        for each, reward in zip(prompts, rewards, strict=True)
    ]
