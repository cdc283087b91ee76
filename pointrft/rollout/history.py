"""The most recent responses of a run, from which an engine drafts tokens."""

import io
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

MAX_HISTORY_TOKENS = 1 << 19


class ResponseHistory:
    """A first-in, first-out window of at most `max_tokens` tokens of whole responses.

    Drafts decide the shape of each forward pass, and therefore its rounding. A checkpoint stores the
    history so that a resumed run repeats an uninterrupted one bit for bit.
    """

    def __init__(self, max_tokens: int = MAX_HISTORY_TOKENS) -> None:
        self.responses: deque[NDArray[np.int32]] = deque()
        self.token_count = 0
        self._max_tokens = max_tokens

    def extend(self, responses: Iterable[Sequence[int]]) -> None:
        for token_ids in responses:
            self.responses.append(np.array(token_ids, dtype=np.int32))
            self.token_count += len(token_ids)
            while self.token_count > self._max_tokens:
                self.token_count -= len(self.responses.popleft())

    def to_bytes(self) -> bytes:
        """An .npz archive of `lengths` and the concatenated `token_ids`."""
        lengths = np.array([len(response) for response in self.responses], dtype=np.int32)
        token_ids = np.concatenate([np.empty(0, np.int32), *self.responses])
        np.savez(stream := io.BytesIO(), lengths=lengths, token_ids=token_ids)
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        history = cls()
        with np.load(io.BytesIO(content)) as archive:
            parts = np.split(archive["token_ids"], archive["lengths"].cumsum())[:-1]
        history.extend(part.tolist() for part in parts)
        return history
