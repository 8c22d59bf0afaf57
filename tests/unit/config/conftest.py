import shlex

import pytest

from rankrun.cli.dispatch import command_for
from rankrun.config.planning import make_plan
from rankrun.config.settings import Settings


@pytest.fixture
def plan_of(tmp_path, monkeypatch):
    """Builds the plan for a command line in this process. `plan_of.notes` has the notes it would print."""
    monkeypatch.chdir(tmp_path)

    def plan_of(line, job_file=None, **environ):
        if job_file is not None:
            (tmp_path / "job.toml").write_bytes(job_file.encode() if isinstance(job_file, str) else job_file)
            line = f"--config job.toml {line}"
        command, words = command_for(shlex.split(line))
        given = command.make_context("rankrun", list(words)).params
        words = given.pop("words")
        settings = Settings({key: ["true"] if v is True else v for key, v in given.items() if v}, environ)
        plan_of.notes = settings.notes
        return make_plan(settings, words, check_only=False)

    return plan_of
