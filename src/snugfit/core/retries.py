"""Trying an HTTP request again when the server is busy. S3's client does that by itself."""

from typing import Any

PAUSES = (0.5, 2.0)  # seconds before the second try and the third
_LONGEST_PAUSE = 300  # seconds, whatever a server asks for


def is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def pause_for(headers: Any, usual: float) -> float:
    """Return the seconds that a response asks to be left alone for, or else `usual`."""
    asked = headers.get("Retry-After", "")
    return min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else usual


def storage_options(url: str) -> dict[str, Any]:
    """Return the options with which fsspec retries this URL's requests."""
    return {"get_client": _client} if url.startswith(("http://", "https://")) else {}


async def _client(**options: Any) -> Any:
    import aiohttp

    return aiohttp.ClientSession(middlewares=[_retrying], **options)


async def _retrying(request: Any, send: Any) -> Any:
    import asyncio

    response = await send(request)
    # Some servers fail every HEAD request, after which fsspec sends a GET.
    for pause in PAUSES if request.method == "GET" else ():
        if not is_transient(response.status):
            break
        response.release()
        await asyncio.sleep(pause_for(response.headers, pause))
        response = await send(request)
    if is_transient(response.status) or response.status in (401, 403):
        response.release()
        # fsspec would take the response, or an error of aiohttp's, for a missing file.
        raise RuntimeError(f"the server answered {response.status} {response.reason}")
    return response
