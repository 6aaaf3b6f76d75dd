"""Makes text from a model or a file safe to show."""

import re

# C0 and C1 controls but tab and newline; the marks that reorder a line; surrogates, which cannot be encoded.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drops carriage returns, and escapes other control characters, as in \\x1b.

    Each character is judged alone, so an escape sequence that is split between two streamed pieces is still disarmed.
    """
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r", ""))
