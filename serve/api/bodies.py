"""From the bytes of a request to a JSON object, within limits."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from specloom.serve.api.errors import ApiError, busy
from specloom.serve.settings import BODIES_AT_ONCE, MAX_DEPTH, MAX_VALUES, SMALL_BODY, ServerSettings


class Bodies:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._held = 0  # bytes

    async def attend(
        self, scope: Scope, receive: Receive, answer: Callable[[bytearray, ExitStack], Coroutine[Any, Any, None]]
    ) -> None:
        """Reads a body for `answer`, which is cancelled if the client leaves, whatever it is doing.

        The body counts against the limit for all bodies until `answer` ends, or closes the stack that it is given.
        """
        with ExitStack() as holding:
            try:
                body = await self._read(Request(scope, receive), holding)
            except ClientDisconnect:
                return
            work = asyncio.create_task(answer(body, holding))
            gone = asyncio.create_task(_disconnection(receive))
            gone.add_done_callback(lambda _: work.cancel())
            try:
                await work
            except asyncio.CancelledError:
                if not gone.done():
                    raise
            finally:
                gone.cancel()

    async def _read(self, request: Request, holding: ExitStack) -> bytearray:
        limit = self._settings.max_body
        seconds = self._settings.client_timeout
        body = bytearray()
        holding.callback(self._release, body)
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "a compressed body is not accepted. Send it with no Content-Encoding.")
        declared = request.headers.get("content-length", "")
        self._check_size(float(declared) if declared.isdecimal() else 0)
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    self._check_size(size := len(body) + len(chunk))
                    if size > SMALL_BODY * limit and self._held + len(chunk) > BODIES_AT_ONCE * limit:
                        raise busy("the server is reading too many large requests.")
                    body += chunk
                    self._held += len(chunk)
        except TimeoutError:
            message = f"the body did not arrive within {seconds:g} seconds."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return body

    def _check_size(self, size: float) -> None:
        if size > (limit := self._settings.max_body):
            message = f"the body is over the limit of {limit:,} bytes. Send less, or raise the server's --max-body."
            raise ApiError(413, message, code="request_too_large")

    def _release(self, body: bytearray) -> None:
        self._held -= len(body)
        body.clear()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def parse(body: bytes | bytearray) -> dict[str, Any]:
    text = bytes(body).removeprefix(b"\xef\xbb\xbf")
    _check_before_parsing(text)
    try:
        # Unlike the standard parser, it refuses half a surrogate pair, which is not text.
        data = from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        raise ApiError(400, f"the body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object.")
    _check_values(data)
    return data


def _check_before_parsing(text: bytes) -> None:
    """Counts strings, arrays and objects. Building millions of them would hold every thread up for seconds."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    _check_count(strings := text.count(b'"') // 2)
    outside = b"".join(text.split(b'"')[::2])
    _check_count(strings + outside.count(b"[") + outside.count(b"{"))


def _check_values(data: dict[str, Any]) -> None:
    prompt = data.get("prompt") or data.get("input")
    rows = [prompt]
    if type(prompt) is list and prompt and type(prompt[0]) is list:
        rows = prompt
    token_lists = {id(row) for row in rows if type(row) is list and set(map(type, row)) == {int}}
    level: list[Any] = [data]
    count = 1
    for _ in range(MAX_DEPTH):
        level = [node for node in level if id(node) not in token_lists]
        count += sum(2 * len(node) if type(node) is dict else len(node) for node in level)
        _check_count(count)
        values = [value for node in level for value in (node.values() if type(node) is dict else node)]
        if any(type(value) is float and math.isinf(value) for value in values):
            raise ApiError(400, "the body holds a number too large for a float.")
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return
    raise _too_deep()


def _check_count(count: int) -> None:
    if count > MAX_VALUES:
        message = f"the body holds over {MAX_VALUES:,} keys and values, not counting a prompt's token ids. Send fewer."
        raise ApiError(400, message)


def _too_deep() -> ApiError:
    return ApiError(400, f"the body nests arrays and objects more than {MAX_DEPTH} deep.")
