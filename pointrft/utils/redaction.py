"""Removes API keys from text that is logged or saved."""

import re
from collections.abc import Iterable

_MASK = "[key]"
_FRAGMENT_LENGTH = 8
_TOKEN = re.compile(r"""[^\s"',]+""")


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._fragments = {
            secret[start : start + _FRAGMENT_LENGTH]
            for secret in self._secrets
            for start in range(len(secret) - _FRAGMENT_LENGTH + 1)
        }

    def redact_error(self, text: str) -> str:
        """Also masks each token that contains part of a secret, since servers truncate and escape keys."""
        for secret in self._secrets:
            text = text.replace(secret, _MASK)
        return _TOKEN.sub(
            lambda token: _MASK if any(part in token[0] for part in self._fragments) else token[0], text
        )

    def redact_completion(self, text: str) -> str:
        """A placeholder key such as "EMPTY" or "1" also occurs in valid text, so it needs the prefix."""
        for secret in self._secrets:
            is_placeholder = len(secret) < (16 if secret.isalpha() else _FRAGMENT_LENGTH)
            prefix = "Bearer " if is_placeholder else ""
            text = text.replace(prefix + secret, prefix + _MASK)
        return text
