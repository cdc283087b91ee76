"""Random model directories of each family. `tied_model` and `untied_model` are Qwen2.5-VL's."""

from dataclasses import replace

import pytest

from pointrft.synthetic import charts
from pointrft.synthetic.random_model import write_random_model
from pointrft.synthetic.tokenizer import write_tokenizer
from tests.support import TINY

# head_dim is not hidden_size / num_attention_heads, as in the 4B. The tests' images both upsample and
# downsample the position grid, and the last text layer gets DeepStack features.
TINY_QWEN3 = replace(TINY, model_type="qwen3_vl", head_dim=32, position_grid_size=6)


def write_tiny_model(directory, sizes):
    write_tokenizer(directory, charts.PHRASES)
    write_random_model(directory, sizes, seed=0)
    return directory


@pytest.fixture(scope="session")
def tied_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tied"), TINY)


@pytest.fixture(scope="session")
def untied_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("untied"), replace(TINY, tie_word_embeddings=False))


@pytest.fixture(scope="session")
def qwen3_model(tmp_path_factory):
    """With tied embeddings."""
    return write_tiny_model(tmp_path_factory.mktemp("qwen3"), TINY_QWEN3)


@pytest.fixture(scope="session")
def qwen3_untied_model(tmp_path_factory):
    """The last vision block and the last text layer have no DeepStack features, as in the real models."""
    sizes = replace(TINY_QWEN3, tie_word_embeddings=False, num_hidden_layers=3, vision_depth=3)
    return write_tiny_model(tmp_path_factory.mktemp("qwen3-untied"), sizes)


@pytest.fixture(params=["tied_model", "qwen3_model"])
def family_model(request):
    """A model of each family."""
    return request.getfixturevalue(request.param)
