"""The reasons for which a row is rejected."""

from enum import StrEnum

from pointrft.utils.openai_client import ChatCompletion, Endpoint


class RejectionReason(StrEnum):
    NO_REPLY = "no reply"
    EMPTY_REPLY = "empty reply"
    TRUNCATED = "cut off"
    UNREADABLE_IMAGE = "unreadable image"
    MALFORMED = "malformed"
    NO_IMAGE = "no image"
    REFUSED = "refused"
    WRONG_ANSWER = "wrong answer"


# These depend on a server, a limit or a file rather than on the row, so the next run retries them.
RETRYABLE_REASONS = (
    RejectionReason.NO_REPLY,
    RejectionReason.EMPTY_REPLY,
    RejectionReason.TRUNCATED,
    RejectionReason.UNREADABLE_IMAGE,
)


class RowRejectedError(Exception):
    def __init__(self, reason: RejectionReason, detail: str, reply: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail, self.reply = reason, detail, reply


def reject_incomplete_reply(endpoint: Endpoint, reply: ChatCompletion, max_tokens: int) -> RowRejectedError:
    """Counts the row as a failure of `endpoint`, which raises PointRftError if it keeps failing."""
    reason, detail = RejectionReason.EMPTY_REPLY, "the reply is empty"
    if reply.truncated:
        reason, detail = (
            RejectionReason.TRUNCATED,
            f"the reply exceeds {max_tokens} tokens; raise --max-tokens",
        )
    endpoint.record_failure(detail)
    return RowRejectedError(reason, f"{endpoint}: {detail}", reply.text)
