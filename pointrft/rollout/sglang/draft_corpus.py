"""Keeps earlier responses in the external corpus of SGLang's n-gram drafter, which survives a cache flush."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointrft.utils.errors import PointRftError

_CORPUS_ID = "history"
# The index is rebuilt at every step, in about 1 s at this size.
_MAX_CORPUS_TOKENS = 1 << 18
_POLL_SECONDS = 0.01


class DraftCorpus:
    """The scheduler indexes a corpus in a background thread, while it receives the next weights."""

    def __init__(self, tokenizer_manager: Any) -> None:
        self._manager = tokenizer_manager
        self._pending_load: asyncio.Task[Any] | None = None

    async def replace(self, responses: Sequence[NDArray[np.int32]]) -> None:
        """Returns once the load has started."""
        from sglang.srt.managers.io_struct import AddExternalCorpusReqInput
        from sglang.srt.speculative.cpp_ngram.external_corpus import SEPARATOR_TOKEN

        await self.wait_until_loaded()
        # The drafter divides its budget among all corpora, so there is only ever one.
        _check_reply(await self._manager.remove_external_corpus(_CORPUS_ID))
        if not responses:
            return
        token_ids = [token_id for response in responses for token_id in (*response.tolist(), SEPARATOR_TOKEN)]
        request = AddExternalCorpusReqInput(
            corpus_id=_CORPUS_ID, token_chunks=[token_ids[-_MAX_CORPUS_TOKENS:]]
        )
        # `add_external_corpus` accepts only text, and tokenizing it again would change the sampled ids.
        self._pending_load = asyncio.create_task(self._manager.add_external_corpus_communicator(request))
        await asyncio.sleep(0)

    async def wait_until_loaded(self) -> None:
        load, self._pending_load = self._pending_load, None
        if load is None:
            return
        while not (await asyncio.wait([load], timeout=_POLL_SECONDS))[0]:
            # An idle scheduler sleeps for 1 s, or until a request arrives, before it reports the load.
            await self._manager.list_external_corpora()
        _check_reply(load.result()[0])


def _check_reply(reply: Any) -> None:
    if not reply.success:
        raise PointRftError(f"the n-gram drafter's corpus was not updated: {reply.message}")
