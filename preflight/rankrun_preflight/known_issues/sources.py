"""Signs in the job's own code, which is read only when an entry asks."""

import ast
import os
import warnings
from collections.abc import Sequence
from functools import cached_property

from rankrun_preflight.findings import Location
from rankrun_preflight.textfile import UnreadableFileError, read_text


class Sources:
    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths

    def find(self, sign: str) -> Location | None:
        """The first line that holds `sign` before any comment."""
        for path, text in self._texts.items():
            if sign in text:
                for number, line in enumerate(text.split("\n"), 1):
                    if sign in line.partition("#")[0]:
                        return Location(path, number)
        return None

    def opening_import(self, module: str) -> Location | None:
        """Where the script imports the installed `module` before it runs any statement of another kind."""
        own_copy = (f"{os.sep}{module}.py", f"{os.sep}{module}{os.sep}__init__.py")
        if not self._paths or any((os.sep + path).endswith(own_copy) for path in self._paths):
            return None
        script = self._paths[0]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                statements = ast.parse(self._texts.get(script, "")).body
        except (SyntaxError, ValueError, RecursionError):
            return None
        for statement in statements:
            if isinstance(statement, ast.Import):
                names = [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                names = [] if statement.level else [statement.module or ""]
            elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
                continue
            else:
                break
            if any(name.partition(".")[0] == module for name in names):
                return Location(script, statement.lineno)
        return None

    @cached_property
    def _texts(self) -> dict[str, str]:
        texts = {}
        for path in filter(os.path.isfile, self._paths):
            try:
                texts[path] = read_text(path)
            except UnreadableFileError:
                continue
        return texts
