"""Groups a script's arguments by option, without knowing its parser."""

import re
from collections.abc import Sequence

_OPTION = re.compile(r"--?[A-Za-z]")
_ASSIGNMENT = re.compile(r"[-+]{0,2}[A-Za-z_][\w.-]*=")


def group_arguments(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Reads `--key a b`, `--key=a` and `key=a` as a name and its values. A positional has an empty name."""
    groups: list[tuple[str, list[str]]] = []
    takes_values = False
    for word in words:
        is_padded_base64 = takes_values and re.fullmatch(r"\w+==?", word)
        if _ASSIGNMENT.match(word) and not is_padded_base64:
            name, _, value = word.partition("=")
            groups.append((name, [value]))
            takes_values = False
        elif _OPTION.match(word):
            groups.append((word, []))
            takes_values = True
        elif takes_values:
            groups[-1][1].append(word)
        else:
            groups.append(("", [word]))
    return groups
