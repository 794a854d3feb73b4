"""Checking a server's base URL, and telling whether it is the user's own."""

from __future__ import annotations

from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from loopwarden.errors import UsageError

_ENDPOINTS = ("/chat/completions", "/responses", "/messages")
_LOCAL_NAMES = (".localhost", ".local", ".internal", ".home.arpa")


@dataclass(frozen=True, slots=True)
class Address:
    origin: str
    host: str
    path: str
    query: str

    @classmethod
    def parse(cls, base_url: str) -> Address:
        # No message repeats the URL, which may hold a secret.
        bad = UsageError("the base URL must be an http or https address, such as http://localhost:8080/v1")
        try:
            url = urlsplit(base_url.strip())
            host, _ = (url.hostname or "").encode("idna").decode(), url.port
        except ValueError:
            raise bad from None
        if "@" in url.netloc or any(name != "api-version" for name, _ in parse_qsl(url.query, True)):
            raise UsageError(
                "the base URL is stored with the run, so it may hold no credentials and no query but "
                "api-version: put the key in the provider's environment variable"
            )
        if (
            url.scheme not in ("http", "https")
            or not host
            or " " in url.netloc
            or not url.geturl().isprintable()
        ):
            raise bad
        return cls(f"{url.scheme}://{url.netloc}", host, url.path.rstrip("/"), url.query)

    def url(self, endpoint: str) -> str:
        """Where to post. The base may be a bare host, or may already end in the endpoint."""
        base = self.path or "/v1"
        if ending := next((ending for ending in _ENDPOINTS if base.endswith(ending)), None):
            base = base.removesuffix(ending)
        elif endpoint == "/messages" and not base.endswith("/v1"):  # Anthropic's base URLs leave it out
            base += "/v1"
        return f"{self.origin}{base}{endpoint}{'?' if self.query else ''}{self.query}"

    @property
    def at_openai(self) -> bool:
        return f".{self.host}".endswith(".api.openai.com")

    @property
    def local(self) -> bool:
        """Whether the host is this machine or on a private network, judged with no lookup."""
        try:
            return not ip_address(self.host).is_global
        except ValueError:
            return f".{self.host}".endswith(_LOCAL_NAMES)
