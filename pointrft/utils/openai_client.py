"""A client for one model at an OpenAI-compatible URL, with authentication, retries and error handling."""

import asyncio
import email.utils
import itertools
import os
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import openai
import yarl
from pydantic import BaseModel, Field, ValidationError

from .errors import PointRftError
from .redaction import Redactor

INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0
_MAX_RETRY_AFTER_SECONDS = 600.0
_MAX_CONSECUTIVE_FAILURES = 20
_RETRYABLE_STATUSES = (408, 409, 429)
_INVALID_REQUEST_STATUSES = (400, 413, 422)
_REFUSAL_CODES = ("content_filter", "content_policy_violation")
_ALLOWED_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}
# Some gateways take a token in the URL's path. A segment of this length is treated as one.
_MIN_PATH_TOKEN_LENGTH = 12


class RequestFailedError(Exception):
    """A request failed after all its retries. Other requests may still succeed."""


class ChatCompletion(NamedTuple):
    text: str
    refused: bool = False
    truncated: bool = False

    @property
    def final_text(self) -> str:
        """`text` without the reasoning that a server with no reasoning parser leaves before it."""
        return self.text.rpartition("</think>")[2]

    @property
    def is_incomplete(self) -> bool:
        """Empty or truncated, which indicates a server error or a low token limit."""
        return not self.refused and (self.truncated or not self.text.strip())


@dataclass
class TokenUsage:
    requests: int = 0
    retries: int = 0  # requests repeated after an error
    input_tokens: int = 0
    output_tokens: int = 0


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _ResponseBody(BaseModel):
    """The fields that are read. The openai package constructs its own type without validation."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def build_user_message(image_urls: Sequence[str], text: str) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    # A server would tokenize a literal "<|im_end|>" as the end of the turn.
    return {"role": "user", "content": [*parts, {"type": "text", "text": text.replace("<|", "< |")}]}


class Endpoint:
    """No text that this class returns or raises contains the API key."""

    def __init__(self, role: str, url: str, model: str, timeout: float, retries: int) -> None:
        self._role, self._model, self._timeout, self._max_retries = role, model, timeout, retries
        self._key_variable = f"POINTRFT_{role.upper()}_API_KEY"
        self._url = self._parse_url(url)
        self._key = os.environ.get(self._key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise PointRftError(f"{self._key_variable} must contain only printable ASCII characters")
        path_tokens = [part for part in self._url.parts if len(part) >= _MIN_PATH_TOKEN_LENGTH]
        self._redactor = Redactor([self._key, *path_tokens])
        self._client = self._create_client()
        self._paused_until, self._consecutive_failures, self._has_connected = 0.0, 0, False
        self.usage = TokenUsage()

    async def request_completion(
        self, messages: list[dict[str, Any]], usage: TokenUsage, **sampling_params: float
    ) -> ChatCompletion:
        """Adds its requests and tokens to `usage`.

        Raises RequestFailedError if this request failed, and PointRftError if every other would fail too.
        """
        body = {"model": self._model, "messages": messages, **sampling_params}
        for attempt in itertools.count():
            while (delay := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            for counters in (usage, self.usage):
                counters.requests += 1
                counters.retries += attempt > 0
            try:
                return self._parse_response(await self._post_request(body), usage)
            except openai.APIStatusError as error:
                failure = self._describe_status_error(error)
                if error.code in _REFUSAL_CODES:
                    return ChatCompletion(failure, refused=True)
                if error.status_code in _INVALID_REQUEST_STATUSES:
                    break
                self._handle_status_error(error)
            except TimeoutError:
                failure = f"no reply in {self._timeout:g} s"
            except openai.APIConnectionError as error:
                # Includes APITimeoutError, which the aiohttp transport raises for a refused connection.
                cause = error.__cause__ or error
                failure = f"connection failed: {self._redactor.redact_error(repr(cause))}"
                if isinstance(cause.__cause__, aiohttp.ClientConnectorError) and not self._has_connected:
                    raise PointRftError(f"cannot reach {self}: {failure}") from None
            except ValidationError:
                failure = "the reply is not a chat completion"
            if attempt == self._max_retries:
                break
            backoff = min(INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, 16), _MAX_BACKOFF_SECONDS)
            await asyncio.sleep(backoff * random.uniform(0.5, 1))
        self.record_failure(failure)
        raise RequestFailedError(f"the {self._role}: {failure}")

    def record_failure(self, description: str) -> None:
        """Raises PointRftError after too many failed rows with no complete reply between them."""
        self._consecutive_failures += 1
        if self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
            raise PointRftError(
                f"{self} failed on {self._consecutive_failures} consecutive rows; last error: {description}"
            )

    async def close(self) -> None:
        await self._client.close()

    def __str__(self) -> str:
        location = self._redactor.redact_completion(f"{self._model} at {self._url.origin()}")
        return f"the {self._role} ({location})"

    def _parse_url(self, text: str) -> yarl.URL:
        """The error does not quote `text`, which may contain a credential."""
        with suppress(ValueError):
            url = yarl.URL(text)
            has_credentials = "@" in url.raw_authority or url.query_string or url.fragment
            if url.scheme in ("http", "https") and url.host and not has_credentials:
                return url
        raise PointRftError(
            f"--{self._role}-url must look like http://localhost:8000/v1, with no password, query or "
            f"fragment; set the key in {self._key_variable}"
        )

    async def _post_request(self, body: dict[str, Any]) -> bytes:
        # `chat.completions.create` traverses the body's type annotations, which adds 50% CPU time.
        async with asyncio.timeout(self._timeout):
            content = await self._client.post("/chat/completions", body=body, cast_to=bytes)
        self._has_connected = True
        return content

    def _create_client(self) -> openai.AsyncOpenAI:
        # httpx's own transport scans all connections for each request, and cannot saturate 64 of them.
        http_client = openai.DefaultAioHttpClient(
            follow_redirects=False,
            trust_env=self._url.scheme == "https",  # over plain HTTP, a proxy would read the key
            event_hooks={"request": [self._set_headers]},
        )
        # By default the client reads OPENAI_API_KEY, and ignores a Retry-After above 60 s.
        return openai.AsyncOpenAI(
            api_key="unused", base_url=str(self._url), timeout=None, max_retries=0, http_client=http_client
        )

    async def _set_headers(self, request: Any) -> None:
        """Removes the headers that the client read from the environment, such as OPENAI_ORG_ID's.

        `request` is an httpx2 request, or an httpx one under the openai release that SGLang pins.
        """
        for name in request.headers.keys() - _ALLOWED_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _parse_response(self, content: bytes, usage: TokenUsage) -> ChatCompletion:
        body = _ResponseBody.model_validate_json(content)
        token_counts, choice = body.usage or _Usage(), body.choices[0]
        for counters in (usage, self.usage):
            counters.input_tokens += token_counts.prompt_tokens or 0
            counters.output_tokens += token_counts.completion_tokens or 0
        completion = ChatCompletion(
            self._redactor.redact_completion(choice.message.refusal or choice.message.content or ""),
            refused=bool(choice.message.refusal) or choice.finish_reason == "content_filter",
            truncated=choice.finish_reason == "length",
        )
        if not completion.is_incomplete:
            self._consecutive_failures = 0
        return completion

    def _handle_status_error(self, error: openai.APIStatusError) -> None:
        """Raises on a permanent error. Otherwise delays all requests by the response's Retry-After."""
        self._has_connected = True
        status, message = error.status_code, f"{self} answered {self._describe_status_error(error)}"
        delay = parse_retry_after(error.response.headers)
        if status in (401, 403):
            message += f"\n{'check' if self._key else 'set'} {self._key_variable}"
        elif error.code == "insufficient_quota":
            message += "\nthe account's quota is exhausted"
        elif status < 500 and status not in _RETRYABLE_STATUSES:
            message += "\ncheck the model's name and the URL, which often ends in /v1"
        elif delay > _MAX_RETRY_AFTER_SECONDS:
            message += f"\nits Retry-After is {delay:,.0f} s"
        else:
            self._paused_until = max(self._paused_until, time.monotonic() + delay)
            return
        # The original exception contains the unredacted response body.
        raise PointRftError(message) from None

    def _describe_status_error(self, error: openai.APIStatusError) -> str:
        message = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        return f"{error.status_code} {self._redactor.redact_error(str(message)[:4096])[:300]!r}"


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Returns seconds, from OpenAI's `retry-after-ms`, or from `retry-after` as seconds or a date."""
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if (value := headers.get(name, "")).replace(".", "", 1).isdecimal():
            return float(value) * seconds_per_unit
    date = email.utils.parsedate_tz(headers.get("retry-after"))
    return max(email.utils.mktime_tz(date) - time.time(), 0.0) if date else 0.0
