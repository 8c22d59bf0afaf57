import pytest

from rankrun.logs import explain_logs


@pytest.fixture
def explain(tmp_path, monkeypatch):
    """Explains one log, or a dictionary of logs by file name."""
    monkeypatch.chdir(tmp_path)

    def explain(logs):
        files = logs if isinstance(logs, dict) else {"job.log": logs}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return explain_logs(list(dict.fromkeys(name.partition("/")[0] for name in files)))

    return explain


@pytest.fixture
def cause(explain):
    def cause(logs):
        first, *others = findings = explain(logs)
        assert [finding.severity for finding in findings] == ["error"] + ["warning"] * len(others)
        assert first.fix
        return first

    return cause
