"""The checks that a request passes before its route: its origin, its size and its speed."""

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
GZIP_WBITS = 16 + zlib.MAX_WBITS
CHUNK_OVERHEAD_BYTES = 64  # Even a chunk of one byte takes this much memory.


def error_response(status: int, message: str) -> JSONResponse:
    """Returns an error in the shape that TF Serving gives it."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return JSONResponse({"error": message}, status, headers)


class Admission:
    """Middleware that refuses foreign, large and slow requests, and unzips the others' bodies.

    Args:
        app: The routes.
        local_name: The server's `--host`, if only this machine can reach that.

    Attributes:
        held_bytes: The memory that all the open requests count for together.
    """

    def __init__(self, app: ASGIApp, local_name: str | None) -> None:
        self.app = app
        self.local_name = local_name
        self.held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuses a request, or reads its whole body and passes it on to the routes."""
        headers = Headers(scope=scope)
        problem = self._cross_site_problem(headers)
        if problem:
            return await _refuse(error_response(403, problem), receive, send)
        if int(headers.get("content-length", 0)) > limits.MAX_BODY_MB * MB:
            return await _refuse(error_response(413, TOO_LARGE), receive, send)
        is_zipped = "gzip" in headers.get("content-encoding", "").lower()
        body = _BufferedBody(self, receive, is_zipped)
        try:
            if scope["method"] == "POST":
                await body.read_all()
            await self.app(scope, body.receive, send)
        except HTTPException as error:
            body.release()
            response = error_response(error.status_code, error.detail)
            await _refuse(response, body.receive_unread, send)
        finally:
            body.release()

    def _cross_site_problem(self, headers: Headers) -> str | None:
        """Returns why a request seems to come from another site's page, or `None`.

        Such a page names itself as the origin, or points its own name at this host.
        """
        host = headers.get("host", "").lower()
        host_name = re.sub(r":\d*$", "", host).strip("[]")
        is_local_name = host_name in ("", "localhost", self.local_name)
        if self.local_name and not (is_local_name or is_loopback(host_name)):
            return "Ask for this server as localhost. --host=0.0.0.0 would let other names in."
        origin = headers.get("origin")
        if origin is None:
            return None
        _, _, origin_host = origin.lower().partition("://")
        if not host or origin_host != host:
            return "Another site's page may not use this server."
        return None


def is_loopback(address: str) -> bool:
    """Returns whether `address` is a loopback IP address. A host name is not."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class _BufferedBody:
    """One request's body, which counts towards `Admission.held_bytes` until it is released."""

    def __init__(self, admission: Admission, receive: Receive, is_zipped: bool) -> None:
        self._admission = admission
        self._receive = receive
        self._unzipper = zlib.decompressobj(GZIP_WBITS) if is_zipped else None
        self._chunks: list[bytes] = []
        self._size = 0
        self._held_bytes = 0
        self._is_complete = False

    async def read_all(self) -> None:
        """Reads and unzips the body. Raises `HTTPException` if it is broken or past a limit."""
        self._reserve(limits.OPEN_REQUEST_KB * 1024)
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while not self._is_complete:
                    self._add_message(await self._receive())
        except TimeoutError:
            late = f"The request did not arrive within {limits.BODY_SECONDS} s."
            raise HTTPException(408, late) from None
        except zlib.error as error:
            raise HTTPException(400, f"The body is not valid gzip: {error}.") from None
        # `receive` pops from the end, and has a chunk to give even for an empty body.
        self._chunks.append(b"")
        self._chunks.reverse()

    async def receive(self) -> Message:
        """Hands the chunks to the routes one by one, so that they are never held twice."""
        if not self._chunks:
            return await self._receive()
        chunk = self._chunks.pop()
        return {"type": "http.request", "body": chunk, "more_body": bool(self._chunks)}

    async def receive_unread(self) -> Message:
        """Returns the client's next message, or an empty one if the whole body has come."""
        return {} if self._is_complete else await self._receive()

    def release(self) -> None:
        """Drops the chunks, and gives their memory back. It is safe to call twice."""
        self._admission.held_bytes -= self._held_bytes
        self._chunks = []
        self._held_bytes = 0

    def _add_message(self, message: Message) -> None:
        """Keeps the chunk that an ASGI message holds, unzipped a megabyte at a time."""
        self._is_complete = not message.get("more_body")
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The request was cut off.")
        chunk = message.get("body", b"")
        unzipper = self._unzipper
        if not unzipper:
            self._keep(chunk)
            return
        while chunk:
            if unzipper.eof:
                raise zlib.error("more follows its end")
            self._keep(unzipper.decompress(chunk, MB))
            chunk = unzipper.unconsumed_tail or unzipper.unused_data
        if self._is_complete and not unzipper.eof:
            raise zlib.error("it is cut off")

    def _keep(self, chunk: bytes) -> None:
        """Stores an unzipped chunk, unless it takes the body past its limit."""
        self._size += len(chunk)
        if self._size > limits.MAX_BODY_MB * MB:
            raise HTTPException(413, TOO_LARGE)
        self._reserve(len(chunk) + CHUNK_OVERHEAD_BYTES)
        self._chunks.append(chunk)

    def _reserve(self, size: int) -> None:
        """Takes `size` bytes from the allowance that all open requests share, if it has them."""
        if self._admission.held_bytes + size > limits.MAX_HELD_MB * MB:
            raise HTTPException(429, BUSY)
        self._admission.held_bytes += size
        self._held_bytes += size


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
