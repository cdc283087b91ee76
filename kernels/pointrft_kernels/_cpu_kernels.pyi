from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

LANE_COUNT: int

def compute_attention(
    query: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    tasks: ArrayLike,
    block_ids: ArrayLike,
    subtree_ends: ArrayLike,
    thread_count: int,
    /,
) -> NDArray[np.float32]: ...
def cut_patches(
    pixels: ArrayLike,
    byte_offsets: ArrayLike,
    row_strides: ArrayLike,
    patch_size: int,
    scales: Sequence[float],
    shifts: Sequence[float],
    thread_count: int,
    /,
) -> NDArray[np.float32]: ...
