"""Random models of real widths, for tests on a card."""

from dataclasses import replace

import torch

from pointrft.synthetic import charts, random_model
from pointrft.synthetic.tokenizer import write_tokenizer

MODEL_NAMES = ("QWEN_3B", "QWEN_7B", "QWEN3_2B")


def write_shallow_model(directory, name):
    sizes = replace(getattr(random_model, name), num_hidden_layers=2, vision_depth=2, full_attention_every=2)
    sizes = replace(sizes, deepstack_layers=(0,)) if sizes.deepstack_layers else sizes
    write_tokenizer(directory, charts.PHRASES)
    return random_model.write_random_model(directory, sizes, 0, torch.bfloat16, "cuda")
