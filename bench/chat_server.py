"""A loopback server that implements OpenAI's chat completions, for benchmarks and tests."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any, NamedTuple


class HttpRequest(NamedTuple):
    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    time: float


class HttpResponse(NamedTuple):
    body: object  # bytes are sent as they are, and None drops the connection
    status: int = 200
    headers: Mapping[str, str] = {}


def build_completion(
    text: str | None, finish_reason: str = "stop", refusal: str | None = None
) -> HttpResponse:
    message = {"role": "assistant", "content": text, "refusal": refusal}
    return HttpResponse(
        {
            "id": "chatcmpl-0",
            "object": "chat.completion",
            "created": 0,
            "model": "loopback",
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
        }
    )


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignores the disconnects of clients that time out or are killed."""
        if not isinstance(sys.exception(), ConnectionError | json.JSONDecodeError):
            super().handle_error(request, client_address)


@contextmanager
def run_chat_server(respond: Callable[[HttpRequest], HttpResponse]) -> Iterator[str]:
    """Yields the base URL. `respond` runs on a thread for each connection."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        wbufsize = -1  # headers and body in one packet

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            headers = {name.lower(): value for name, value in self.headers.items()}
            response = respond(HttpRequest(self.path, headers, body, time.monotonic()))
            if response.body is None:
                self.close_connection = True
                return
            content = (
                response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
            )
            self.send_response_only(response.status)
            response_headers = {
                "content-type": "application/json",
                "content-length": str(len(content)),
                **response.headers,
            }
            for name, value in response_headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    with _Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
