"""Restricts viser's server and page, so that the data stays on this machine.

By default the page loads analytics, the server returns any file for a path that contains `..`, and any web site that
is open in the same browser may connect to the WebSocket.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import viser
import websockets.server

_CONTENT_SECURITY_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; form-action 'none'"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


@contextmanager
def restrict_server(*, is_local: bool) -> Iterator[None]:
    """Restrict a viser server that is created in the block.

    With `is_local`, it accepts only same-origin requests that are addressed to a loopback name.
    """
    stock_serve = websockets.server.serve

    def serve_websocket(*arguments: Any, process_request: Any, **options: Any) -> Any:
        async def handle_request(path: str, headers: Mapping[str, str]) -> Any:
            file_path = path.partition("?")[0]
            if ".." in file_path or (is_local and not _is_local_request(headers)):
                return HTTPStatus.FORBIDDEN, {}, b"Open the viewer at the address that it printed."
            if file_path in ("/", "/index.html") and headers.get("Upgrade") != "websocket":
                response_headers = {"Content-Type": "text/html", "Content-Security-Policy": _CONTENT_SECURITY_POLICY}
                return HTTPStatus.OK, response_headers, _read_index_page()
            return await process_request(path, headers)

        return stock_serve(*arguments, process_request=handle_request, **options)

    with (
        mock.patch("websockets.server.serve", serve_websocket),
        # Viser downloads Node and rebuilds its client if a slow copy has left the sources newer than the build.
        mock.patch("viser._client_autobuild.ensure_client_is_built"),
    ):
        yield


def _is_local_request(headers: Mapping[str, str]) -> bool:
    host = headers.get("Host", "")
    is_same_origin = urlsplit(headers.get("Origin", f"//{host}")).netloc == host
    return is_same_origin and urlsplit(f"//{host}").hostname in _LOOPBACK_NAMES


def _read_index_page() -> bytes:
    """Return viser's page without its analytics, which are all the scripts that are not modules."""
    html = (Path(viser.__file__).parent / "client/build/index.html").read_text("utf8")
    html = re.sub(r"<script(?![^>]*type=\"module\").*?</script>", "", html, flags=re.DOTALL)
    return html.replace("<title>Viser", "<title>sciray").encode()
