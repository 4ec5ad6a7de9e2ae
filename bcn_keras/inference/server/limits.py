"""What the server refuses, so that its memory stays bounded."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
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
    """Middleware for what Starlette's own limit leaves open: slow bodies, and many at once."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = RequestBodyLimitMiddleware(app, MAX_BODY_MB * 2**20)
        self.held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline, size = asyncio.get_running_loop().time() + BODY_SECONDS, 0

        async def counted() -> Message:
            nonlocal size
            if self.held > MAX_HELD_MB * 2**20:
                raise HTTPException(429, BUSY)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    message = await receive()
                    size += len(message.get("body", b""))
                    self.held += len(message.get("body", b""))
                    return message
            raise HTTPException(408, f"The request did not arrive within {BODY_SECONDS} s.")

        if int(Headers(scope=scope).get("content-length", 0)) > MAX_BODY_MB * 2**20:
            too_large = refusal(413, f"The request is over the limit of {MAX_BODY_MB} MB.")
            return await _refuse(too_large, receive, send)
        try:
            await self.app(scope, counted, send)
        finally:
            self.held -= size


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
