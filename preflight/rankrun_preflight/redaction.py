"""Keeps the values of secret-looking variables and arguments out of reports and off the network."""

import hashlib
import re
from collections.abc import Iterable, Mapping

MASK_PREFIX = "<secret "
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?)|(token|apikey|[-_.]key|[-_.]pass|[-_.]auth)([-_]?\d+)?$",
    re.IGNORECASE,
)
# A tokenizer's tokens and a data set's keys.
_HARMLESS_NAME = re.compile(
    r"(^|[-_.])((pad|eos|bos|unk|sep|cls|mask|stop|start|end|image|special|per|max|next)[-_.]token"
    r"|(text|input|output|label|json|data|image|prompt|sort|metric|state)[-_.]key)$",
    re.IGNORECASE,
)
_SECRET_SHAPE = re.compile(
    r"\b(?:hf_|ghp_|sk-)[\w-]{20,}|(?<=://)[^\s/@:]{1,256}:[^\s/@]{1,256}(?=@)|(?<=Bearer[ -])[\w.~+/=-]{8,}"
)
_RANDOM_WORD = r"(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20,}"
# A shorter value, such as "1" or "none", would also match ordinary text.
_SHORTEST_SCRUBBED = 6


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def mask(value: str) -> str:
    """Sixteen bits of hash: enough to see that two hosts differ, too few to identify the value."""
    digest = hashlib.sha256(value.encode(errors="backslashreplace")).hexdigest()
    return f"{MASK_PREFIX}{digest[:4]}>"


def mask_random_words(text: str) -> str:
    """A long run of letters and digits may be a key, whatever it is called."""
    return re.sub(_RANDOM_WORD, lambda match: mask(match[0]), text)


class Redactor:
    def __init__(self, variables: Mapping[str, str], arguments: Iterable[str] = ()) -> None:
        secrets = {value for name, value in variables.items() if looks_secret(name)}
        split = _split_off_secrets(arguments)
        secrets.update(secret for _, secret in split)
        self._secrets = sorted((s for s in secrets if len(s) >= _SHORTEST_SCRUBBED), key=len, reverse=True)
        self.arguments = tuple(
            self.scrub(plain) + (mask(secret) if secret else "") for plain, secret in split
        )

    def scrub(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, mask(secret))
        return _SECRET_SHAPE.sub(lambda match: mask(match[0]), text)


def _split_off_secrets(arguments: Iterable[str]) -> list[tuple[str, str]]:
    """Each argument as (its plain start, its secret end), for `--token X`, `--token=X` and `token=X`."""
    split = []
    secret_follows = False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if secret_follows and not argument.startswith("--"):
            split.append(("", argument))
        elif equals and looks_secret(name):
            split.append((name + equals, value))
        else:
            split.append((argument, ""))
        secret_follows = argument.startswith("-") and not equals and looks_secret(argument)
    return split
