"""What a request passes before its route: where it comes from, and how large and slow it is."""

import asyncio
import contextlib
import ipaddress
import re
import zlib

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bcn_keras.server import limits

MB = 2**20
BUSY = "The server is busy. Try again shortly."
TOO_LARGE = f"The request is over the limit of {limits.MAX_BODY_MB} MB."
GZIP = 16 + zlib.MAX_WBITS


def refusal(status: int, message: str) -> JSONResponse:
    """In TF Serving's shape."""
    return JSONResponse({"error": message}, status, {"Retry-After": "1"} if status == 429 else None)


class Admission:
    """Middleware. Routes get each body unzipped.

    Args:
        app: The routes.
        local_name: The server's `--host`, if only this machine can reach that.
    """

    def __init__(self, app: ASGIApp, local_name: str | None) -> None:
        self.app, self.local_name = app, local_name
        self.held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if problem := self._foreign(headers):
            return await _refuse(refusal(403, problem), receive, send)
        if int(headers.get("content-length", 0)) > limits.MAX_BODY_MB * MB:
            return await _refuse(refusal(413, TOO_LARGE), receive, send)
        body = _Body(self, receive, "gzip" in headers.get("content-encoding", "").lower())
        try:
            if scope["method"] == "POST":
                await body.take_in()
            await self.app(scope, body.receive, send)
        except HTTPException as error:
            body.release()
            await _refuse(refusal(error.status_code, error.detail), body.rest, send)
        finally:
            body.release()

    def _foreign(self, headers: Headers) -> str | None:
        """Another site's page names itself as the origin, or points its own name at this host."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = re.sub(r":\d*$", "", host).strip("[]")
        if self.local_name and not (name in ("", "localhost", self.local_name) or is_local(name)):
            return "Ask for this server as localhost. --host=0.0.0.0 would let other names in."
        if origin is not None and origin.lower().partition("://")[2] != (host or None):
            return "Another site's page may not use this server."
        return None


def is_local(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class _Body:
    """One request's, which counts towards what is held until the request is answered."""

    def __init__(self, admission: Admission, receive: Receive, is_zipped: bool) -> None:
        self._admission, self._receive = admission, receive
        self._unzipper = zlib.decompressobj(GZIP) if is_zipped else None
        self._parts: list[bytes] = []
        self._size = self._held = 0
        self._is_whole = False

    async def take_in(self) -> None:
        self._hold(limits.OPEN_REQUEST_KB * 1024)
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while not self._is_whole:
                    self._add(await self._receive())
        except TimeoutError:
            late = f"The request did not arrive within {limits.BODY_SECONDS} s."
            raise HTTPException(408, late) from None
        except zlib.error as error:
            raise HTTPException(400, f"The body is not valid gzip: {error}.") from None
        self._parts.append(b"")
        self._parts.reverse()

    async def receive(self) -> Message:
        """Hands the parts on one by one, so that they are never held twice."""
        if not self._parts:
            return await self._receive()
        return {"type": "http.request", "body": self._parts.pop(), "more_body": bool(self._parts)}

    async def rest(self) -> Message:
        return {} if self._is_whole else await self._receive()

    def release(self) -> None:
        self._admission.held -= self._held
        self._parts, self._held = [], 0

    def _add(self, message: Message) -> None:
        part, self._is_whole = message.get("body", b""), not message.get("more_body")
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The request was cut off.")
        if not (unzipper := self._unzipper):
            return self._keep(part)
        while part:
            if unzipper.eof:
                raise zlib.error("more follows its end")
            self._keep(unzipper.decompress(part, MB))
            part = unzipper.unconsumed_tail or unzipper.unused_data
        if self._is_whole and not unzipper.eof:
            raise zlib.error("it is cut off")
        return None

    def _keep(self, part: bytes) -> None:
        self._size += len(part)
        if self._size > limits.MAX_BODY_MB * MB:
            raise HTTPException(413, TOO_LARGE)
        self._hold(len(part) + 64)  # A part of one byte takes that much.
        self._parts.append(part)

    def _hold(self, size: int) -> None:
        if self._admission.held + size > limits.MAX_HELD_MB * MB:
            raise HTTPException(429, BUSY)
        self._admission.held += size
        self._held += size


async def _refuse(response: JSONResponse, receive: Receive, send: Send) -> None:
    """Answers at once, but lets the client finish sending, or it would see only a broken pipe."""
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limits.LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
