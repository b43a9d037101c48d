"""The chat page at /. Its files are served as they are, and hold nothing of the model or the server."""

from importlib.resources import files

from starlette.responses import Response
from starlette.routing import Route

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/page.css": ("page.css", "text/css"),
    "/page/chat.js": ("chat.js", "text/javascript"),
    "/page/client.js": ("client.js", "text/javascript"),
    "/page/images.js": ("images.js", "text/javascript"),
    "/page/markdown.js": ("markdown.js", "text/javascript"),
}
_HEADERS = {
    # The page can reach this server and no other, whatever a model writes into it.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}

PATHS = frozenset(_FILES)  # they need no key, since the page is where a user types it


def page_routes() -> list[Route]:
    return [Route(path, _response(*file), methods=["GET"]) for path, file in _FILES.items()]


def _response(name: str, media_type: str) -> Response:
    return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=media_type)
