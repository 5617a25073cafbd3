"""Builds the status page as one document, whose security policy allows only its own script, style and requests."""

import base64
import hashlib
from importlib.resources import files

_markup, _style, _script = (
    files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
)


def _allow(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


HTML = _markup.replace("/* page.css */", _style).replace("/* page.js */", _script).encode()
TYPE = "text/html; charset=utf-8"
HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; script-src {_allow(_script)}; style-src {_allow(_style)}; connect-src 'self'; "
        "img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    )
}
