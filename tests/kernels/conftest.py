"""With --gpu these tests run on the card in bf16. Otherwise they run in Triton's interpreter in fp32."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _create_seeded_tensors_on_the_device(device):
    torch.manual_seed(0)
    with device:
        yield
