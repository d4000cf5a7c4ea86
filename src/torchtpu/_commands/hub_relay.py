"""Passes a dry plan's downloads on to the Hugging Face Hub, and refuses its other requests.

An upload and a download go to one address, under TLS. So the script is given this server as its
HF_ENDPOINT, where the two can be told apart.
"""

import contextlib
import hashlib
import os
import re
import threading
import urllib.request
from collections.abc import Iterator
from http import HTTPStatus
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin

REFUSAL = "a dry plan may only download from the Hub: add --network to let it send its zeros"
# This query is a POST only because it may be long.
_QUERY = re.compile(r"/api/\w+/([^/?]+/){1,2}paths-info/[^/?]+")
_REDIRECTED = "/redirected/"
_OF_ONE_CONNECTION = {"connection", "keep-alive", "transfer-encoding", "host"}
_CHUNK = 1 << 20


class Relay(ThreadingHTTPServer):
    # A snapshot's files are fetched at once.
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        # The Hub keeps large files on other hosts. Only the URLs that it has named are fetched.
        self.redirects: dict[str, str] = {}
        self.digests: set[str] = set()
        """The SHA-256 of each body that has been passed on."""
        # With these handlers alone, redirects and errors come back as they are.
        self.opener = urllib.request.OpenerDirector()
        for kind in ("ProxyHandler", "HTTPHandler", "HTTPSHandler", "UnknownHandler"):
            self.opener.add_handler(getattr(urllib.request, kind)())

    def variables(self) -> dict[str, str]:
        """Return what sends a script's downloads here. Xet would go to servers of its own."""
        direct = dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost")
        off = dict.fromkeys(("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"), "1")
        return {"HF_ENDPOINT": self.url, **direct, **off}

    def local(self, url: str) -> str:
        """Return where the script is to fetch a URL."""
        if url.startswith(f"{self.hub}/"):
            return self.url + url.removeprefix(self.hub)
        path = _REDIRECTED + hashlib.sha256(url.encode()).hexdigest()
        self.redirects[path] = url
        # Clients treat a redirect to another host differently, so this one has another name.
        return self.url.replace("127.0.0.1", "localhost") + path


class _Handler(BaseHTTPRequestHandler):
    server: Relay

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        self._pass_on(None)

    def do_POST(self) -> None:
        if _QUERY.fullmatch(self.path):
            self._pass_on(b"".join(self._body()))
        else:
            self.do_PUT()

    def do_PUT(self) -> None:
        # A client that is still sending would see a broken pipe, and not the reason.
        for _ in self._body():
            pass
        self._fail(HTTPStatus.FORBIDDEN, REFUSAL)

    do_HEAD, do_PATCH, do_DELETE = do_GET, do_PUT, do_PUT

    def _body(self) -> Iterator[bytes]:
        left = int(self.headers.get("Content-Length", 0))
        while left and (chunk := self.rfile.read(min(left, _CHUNK))):
            left -= len(chunk)
            yield chunk

    def _fail(self, status: HTTPStatus, reason: str) -> None:
        self.send_response(status)
        self.send_header("X-Error-Message", reason)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _pass_on(self, body: bytes | None) -> None:
        relay, dropped = self.server, _OF_ONE_CONNECTION | {"content-length"}
        url = relay.redirects.get(self.path, f"{relay.hub}/{self.path.removeprefix('/')}")
        if self.path in relay.redirects:
            dropped |= {"authorization", "cookie"}
        headers = {name: text for name, text in self.headers.items() if name.lower() not in dropped}
        try:
            reply = relay.opener.open(
                urllib.request.Request(url, body, headers, method=self.command)
            )
        except (OSError, HTTPException) as error:
            self._fail(HTTPStatus.BAD_GATEWAY, f"the Hub cannot be reached: {error!a}")
            return
        # Either side may hang up. The script then sees a short body, as it would with no relay.
        with reply, contextlib.suppress(OSError, HTTPException):
            self.send_response_only(reply.status)
            for name, text in reply.headers.items():
                if name.lower() == "location":
                    self.send_header(name, relay.local(urljoin(url, text)))
                elif name.lower() == "link":
                    self.send_header(name, text.replace(f"<{relay.hub}/", f"<{relay.url}/"))
                elif name.lower() not in _OF_ONE_CONNECTION:
                    self.send_header(name, text)
            self.end_headers()
            digest = hashlib.sha256()
            while chunk := reply.read(_CHUNK):
                digest.update(chunk)
                self.wfile.write(chunk)
            if self.command == "GET" and reply.status == HTTPStatus.OK:
                relay.digests.add(digest.hexdigest())


@contextlib.contextmanager
def running() -> Iterator[Relay]:
    with Relay() as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
