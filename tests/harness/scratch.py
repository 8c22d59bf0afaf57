"""A test's own directory."""

import textwrap


class Scratch:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text, executable=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755 if executable else 0o644)
        return path
