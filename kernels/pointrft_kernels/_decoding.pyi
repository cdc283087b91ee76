import numpy as np
from numpy.typing import ArrayLike, NDArray

type IntArray = NDArray[np.int32]
type FloatArray = NDArray[np.float32]

CPU_LANE_COUNT: int

def plan_decode(
    cu_rows: ArrayLike,
    prompt_blocks: ArrayLike,
    prompt_lengths: ArrayLike,
    response_blocks: ArrayLike,
    response_lengths: ArrayLike,
    block_size: int,
    tile_rows: int,
    program_count: int,
    max_splits: int,
    /,
) -> tuple[IntArray, IntArray, IntArray, IntArray]: ...
def compute_cpu_attention(
    query: FloatArray,
    keys: FloatArray,
    values: FloatArray,
    tasks: ArrayLike,
    block_ids: ArrayLike,
    subtree_ends: ArrayLike,
    thread_count: int,
    /,
) -> FloatArray: ...

class Drafter:
    """See csrc/drafter.h."""

    def add_history(self, response: ArrayLike, /) -> None: ...
    def remove_history(self, response: ArrayLike, /) -> None: ...
    def add_group(self, group_id: int, prompt: ArrayLike, /) -> None: ...
    def remove_group(self, group_id: int, /) -> None: ...
    def add_sequence(
        self, sequence_id: int, group_id: int, first_token_id: int, max_tokens: int, /
    ) -> None: ...
    def clear_sequences(self) -> None: ...
    def propose(
        self, sequence_ids: ArrayLike, max_rows: int, max_draft_tokens: int, min_probability: float, /
    ) -> tuple[IntArray, IntArray, IntArray, IntArray, IntArray]: ...
    def accept(self, sampled: ArrayLike, stop_token_ids: ArrayLike, /) -> IntArray: ...
    def index_accepted_tokens(self) -> None: ...
    def count_bytes(self) -> int: ...
