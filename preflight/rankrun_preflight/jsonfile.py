"""JSON as people really write it: comments and trailing commas read like clean JSON."""

import json
import re

from .textfile import UnreadableFileError

# Strings match first, so that their contents are left alone. Nothing here needs its closing mark: no rescans.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


def parse_json(text: str, name: str, repair: bool = True) -> object:
    """`name` stands for the text in errors. Without `repair`, only clean JSON is read."""
    if not text.strip():
        raise UnreadableFileError(f"{name} is empty")
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            if not repair:
                raise
            return json.loads(_TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text)))
    except json.JSONDecodeError as error:
        place = f"{name}:{error.lineno}:{error.colno}"
        raise UnreadableFileError(f"{place}: this is not JSON: {error.msg}") from error
    except RecursionError as error:
        raise UnreadableFileError(f"{name} is nested too deeply") from error
    except ValueError as error:
        raise UnreadableFileError(f"{name} holds a number with too many digits") from error


def _blank(match: re.Match[str]) -> str:
    """Spaces in place of anything but a string, so that errors keep their line and column."""
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])
