from collections.abc import Sequence
from typing import Any

def plan_batch(
    groups: Sequence[tuple[Sequence[int], Sequence[tuple[int, int]], Sequence[Sequence[int]], Sequence[int]]],
    sizes: Sequence[tuple[int, int]],
    patch_size: int,
    merge_size: int,
    window_size: int,
) -> dict[str, Any]: ...
def map_rows(index: Sequence[int], source_count: int) -> tuple[Any, Any, Any]: ...
