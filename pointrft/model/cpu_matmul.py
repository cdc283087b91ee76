"""Matmuls for decoding on a CPU in fp32. oneDNN multiplies a few rows twice as fast by a prepacked weight."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Fewer rows are padded to this count, up to which reading the weight takes all the time. The libraries choose
# a summation order by shape, so a row's result then does not depend on the number of draft rows.
PADDED_ROW_COUNT = 8
# Below this oneDNN's overhead exceeds its gain.
MIN_ONEDNN_ELEMENTS = 100_000
_EXPECTED_ROW_COUNT = 16

type Matmul = Callable[[Tensor], Tensor]


def pack_weights(weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Matmul | None:
    """A function from (rows, in_features) to the concatenated outputs, or None on another device or dtype."""
    if not (weights[0].is_cpu and weights[0].dtype == torch.float32):
        return None
    weight, bias = torch.cat(list(weights)), torch.cat(list(biases)) if biases else None
    if use_onednn := weight.numel() >= MIN_ONEDNN_ELEMENTS and torch.backends.mkldnn.is_available():
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _EXPECTED_ROW_COUNT)

    def multiply(x: Tensor) -> Tensor:
        row_count = x.shape[0]
        if row_count < PADDED_ROW_COUNT:
            x = F.pad(x, (0, 0, 0, PADDED_ROW_COUNT - row_count))
        if not use_onednn:
            return F.linear(x, weight, bias)[:row_count]
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return output[:row_count]

    return multiply
