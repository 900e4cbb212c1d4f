"""Addresses such as s3://bucket/a.jpg: telling them from paths, and hiding their credentials."""

import re

ADDRESS = re.compile(r"(?!file:)([a-z]+::)?[a-z][a-z\d+-]+://", re.IGNORECASE)
# A password may hold a slash, and is then told from a port by its letters. A Path keeps one slash.
USER = re.compile(r"(?i)(https?:/+)[^/?#\s]*@|(:/+)[^/:@\[\s]*:(?!:|\d*[/\s])[^@\s]*@([^/\s]*@)?")
# A parameter is hidden for its name, or for a long opaque value unless its name ends in "id".
SECRET = re.compile(
    r"(?i)([?&#;][\w.-]*(?:sig|token|key|secret|pass|pwd|auth|cred|session|hmac|jwt)[\w.-]*=)"
    r"[^&\s]*|([?&](?:[\w.-]*(?<!id)=)?)(?=[\w%+/~-]*\d)[\w%+/~-]{20,}=*(?![^&\s])"
)


def is_address(path: object) -> bool:
    """Whether `path` is text that fsspec is to open."""
    return isinstance(path, str) and ADDRESS.match(path) is not None


def without_credentials(text: str) -> str:
    """`text`, with no user, password, token or signature in any address."""
    return SECRET.sub(r"\1\2hidden", USER.sub(r"\1\2", text)) if ":/" in text else text
