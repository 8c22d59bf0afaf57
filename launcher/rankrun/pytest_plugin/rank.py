"""A rank's part of a test: pytest, with the user's own arguments, on that one test.

It appends each report to the file `rank<N>` as a line of JSON, so that they survive if the rank is killed.
"""

import contextlib
import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from rankrun import pytest_plugin
from rankrun.core.tracebacks import secondary_error

# These options of pytest and its plug-ins are the business of the user's pytest process alone.
_OVERRIDES: dict[str, object] = {
    "cacheclear": False,
    "capture": "no",  # the launcher keeps the output, also that of a rank which crashes
    "cov_source": [],
    "dist": "no",
    "distload": False,
    "failedfirst": False,
    "lf": False,
    "log_file": os.devnull,
    "looponfail": False,
    "no_header": True,
    "no_summary": True,
    "numprocesses": 0,
    "pastebin": None,
    "pyargs": False,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "trace": False,
    "usepdb": False,
    "xmlpath": None,
}
# Any other plug-in that follows the reports up to the end of the session writes them somewhere.
_NOT_REPORTERS = ("logging-plugin", "terminalreporter")
# The forkserver has imported the plug-ins. This must be the last filter, to outrank the user's `-W error`.
_IGNORE_PRELOADING = "-Wignore:Module already imported so cannot be rewritten"
# A test may patch any of these, and its fixtures are still active when its call is reported.
_now, _write, _encode = time.monotonic, os.write, json.JSONEncoder(default=repr).encode
_Wrapper = Generator[None, Any, None]


class RankPlugin:
    """`lost_peer` is an exception that only followed from the loss of another rank."""

    def __init__(self, directory: Path, test: Mapping[str, Any]) -> None:
        self._directory, self._test, self._rank = directory, test, int(os.environ["RANK"])
        self._records = os.open(
            directory / f"rank{self._rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
        )
        self._is_stopped = False
        self.lost_peer: BaseException | None = None
        self._config: pytest.Config
        self._collected: list[pytest.Item] = []
        self._errors: dict[str, BaseException | None] = {}

    @contextlib.contextmanager
    def stopping_on_sigterm(self) -> Iterator[None]:
        """Makes SIGTERM end the test as Ctrl-C would, so that its fixtures are torn down before it kills."""

        def stop(*_: object) -> None:
            self._is_stopped = True
            restore()
            raise KeyboardInterrupt

        def restore() -> None:
            if signal.getsignal(signal.SIGTERM) is stop:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

        signal.signal(signal.SIGTERM, stop)
        os.register_at_fork(after_in_child=restore)
        try:
            yield
        finally:
            restore()
            if self._is_stopped:
                os.kill(os.getpid(), signal.SIGTERM)

    @pytest.fixture
    def tmp_path(self) -> Path:
        """A temporary directory for this test, which is the same on all its ranks."""
        return Path(self._test["tmp_path"])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> _Wrapper:
        _override(early_config.known_args_namespace, _OVERRIDES)
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> _Wrapper:
        self._config = config
        _override(config.option, self._test["options"] | _OVERRIDES)
        config.option.basetemp = str(self._directory / f"tmp{self._rank}")  # pytest empties it
        config.args = [self._test["function"]]
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        plugins = config.pluginmanager
        for name, plugin in plugins.list_name_plugin():
            reports = hasattr(plugin, "pytest_runtest_logreport") and hasattr(plugin, "pytest_sessionfinish")
            is_needed = name in _NOT_REPORTERS or isinstance(plugin, ModuleType)
            if (reports and not is_needed) or plugin is pytest_plugin or name == "nfplugin":  # that of --nf
                plugins.unregister(plugin)
        if terminal := plugins.get_plugin("terminalreporter"):  # assertions need one
            nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
            config.add_cleanup(nowhere.close)
            plugins.unregister(terminal)
            plugins.register(type(terminal)(config, nowhere), "terminalreporter")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            longrepr = report.longrepr if report.skipped else report.longreprtext
            self._tell_of_setup(report.outcome, longrepr)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # Plug-ins that shard or select tests may have left it out of `session.items`.
        session.items = [item for item in self._collected if item.name == self._test["name"]][:1]
        if not session.items and not session.testsfailed:
            reason = "its parameters and their ids must be the same in every process"
            self._tell_of_setup("failed", f"the rank did not collect {self._test['name']}: {reason}")
        for item in session.items:
            self._tell(event="began")
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        self._tell(event="ended")
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> object:
        """Goes past plug-ins that rerun a test, since one rank cannot do that alone."""
        runner: Any = item.config.pluginmanager.get_plugin("runner")
        return runner.pytest_runtest_protocol(item, None)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        """pytest-timeout's limit is enforced from outside, unless it is to leave out the fixtures."""
        return None if settings.func_only else True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> _Wrapper:
        yield
        self._errors[call.when] = call.excinfo.value if call.excinfo else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        error = self._errors.pop(report.when, None)
        is_subtest = hasattr(report, "context")
        if is_subtest and not report.failed:
            return
        is_secondary = bool(error and secondary_error("".join(traceback.format_exception(error))))
        if is_secondary:
            self.lost_peer = self.lost_peer or error
        self._tell_of(report, error is not None or is_subtest, is_secondary, is_subtest)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            category = [warning_message.category.__module__, warning_message.category.__name__]
            place = [warning_message.filename, warning_message.lineno]
            self._tell(event="warning", warning=[str(warning_message.message), *category, *place])

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._tell(event="exit", reason=excinfo.value.msg, returncode=excinfo.value.returncode)

    def pytest_internalerror(self, excrepr: object) -> None:
        self._tell_of_setup("failed", str(excrepr))

    def _tell_of_setup(self, outcome: Any, longrepr: Any) -> None:
        report = pytest.TestReport("", ("", 0, ""), {}, outcome, longrepr, "setup")
        self._tell_of(report, raised=True)

    def _tell_of(
        self, report: pytest.TestReport, raised: bool, is_secondary: bool = False, is_subtest: bool = False
    ) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._tell(
            event="report", report=data, raised=raised, is_secondary=is_secondary, is_subtest=is_subtest
        )

    def _tell(self, **record: object) -> None:
        if not self._is_stopped:  # what fails from then on is our doing
            _write(self._records, _encode({**record, "rank": self._rank, "at": _now()}).encode() + b"\n")


def _override(options: object, values: dict[str, object]) -> None:
    vars(options).update({name: value for name, value in values.items() if hasattr(options, name)})


def _exit_quickly(code: int) -> None:
    """Finalizing a framework's objects would take longer than a short test, and pytest has cleaned up."""
    if forkserver := sys.modules.get("_rankrun.forkserver"):
        vars(forkserver)["quick_exit_code"] = code


def run(directory: Path, test: Mapping[str, Any]) -> None:
    """Exits with 0 even if the test has failed, so that the other ranks get to finish it."""
    arguments = [*test["arguments"]]
    arguments.insert([*arguments, "--"].index("--"), _IGNORE_PRELOADING)
    plugin = RankPlugin(directory, test)
    with plugin.stopping_on_sigterm():
        status = pytest.main(arguments, [*test["plugins"], plugin])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        sys.exit(status)
    _exit_quickly(1 if plugin.lost_peer else 0)
    if plugin.lost_peer:  # the watch's hook still reports it, and the launcher works out which rank left
        sys.excepthook = lambda *_: None
        raise plugin.lost_peer
