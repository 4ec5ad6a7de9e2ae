"""What the server refuses, so that its memory stays bounded."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_MB, MAX_HELD_MB = 64, 512  # Of one request, and of all that are open.
MAX_PICTURES, MAX_QUEUE = 64, 256
BODY_SECONDS, LINGER_SECONDS = 120, 5
BUSY = "The server is busy. Try again shortly."


def refusal(status: int, message: str) -> JSONResponse:
    """In TF Serving's shape."""
    return JSONResponse({"error": message}, status, {"Retry-After": "1"} if status == 429 else None)


class BoundedBodies:
    """Middleware that reads each body whole, unless that would pass a limit."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, declared = bytearray(), int(Headers(scope=scope).get("content-length", 0))

        async def replay() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        try:
            if refused := await self._read(body, declared, receive):
                await _refuse(refused, receive, send)
            else:
                await self.app(scope, replay, send)
        finally:
            self.held -= len(body)

    async def _read(self, body: bytearray, declared: int, receive: Receive) -> JSONResponse | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BODY_SECONDS):
                is_whole = False
                while max(declared, len(body)) <= MAX_BODY_MB * 2**20:
                    if is_whole:
                        return None
                    if self.held > MAX_HELD_MB * 2**20:
                        return refusal(429, BUSY)
                    message = await receive()
                    body += message.get("body", b"")
                    self.held += len(message.get("body", b""))
                    is_whole = not message.get("more_body")
                return refusal(413, f"The request is over the limit of {MAX_BODY_MB} MB.")
        return refusal(408, f"The request did not arrive within {BODY_SECONDS} s.")


async def _refuse(response: JSONResponse, receive: Receive, send: Send) -> None:
    """Answers at once, but lets the client finish sending, or it would see only a broken pipe."""
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
