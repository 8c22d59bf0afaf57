"""Writes files so that a reader never sees half of one."""

import os


def write_whole(path: str, text: str, mode: int = 0o600) -> None:
    """Hosts that share a home folder write at once; a reader sees one whole file."""
    draft = f"{path}.{os.urandom(8).hex()}.part"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def write_output(path: str, text: str) -> None:
    """For a file that the user named, which may also be a link or a device such as /dev/stdout."""
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
        with open(path, "a" if path.startswith("/dev/") else "w", encoding="utf-8") as file:
            file.write(text)
        return
    os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
    write_whole(path, text, 0o666)
