"""The queue, the command and the webhook, with receivers that are slow or broken."""

import asyncio
import threading
import time

import psutil
import pytest

from harness import PATIENCE, eventually
from harness.webhooks import KEY, WebhookServer
from rankrun.alerts import delivery
from rankrun.alerts.command import EventCommand
from rankrun.alerts.delivery import MAX_WAITING, DeliveryError, Outbox
from rankrun.alerts.events import Event, JobName
from rankrun.alerts.receivers import make_receivers
from rankrun.alerts.webhook import Webhook
from rankrun.core.report import JobResult, Report
from rankrun.runs.catalogue import read_runs
from rankrun.runs.directory import RunDirectory
from rankrun.runs.listing import ListedRun
from rankrun.runs.recorder import RunRecorder
from rankrun_preflight.findings import Finding


def event(kind):
    return Event(kind, "id", 0.0, "summary", JobName("train.py"), None, None, 0)


def never():
    return False


def deliver(destination, *kinds):
    """Returns the messages for the user."""
    outbox, faults = Outbox(destination), []
    outbox.open(faults.append)
    for kind in kinds:
        outbox.post(event(kind))
    outbox.close(time.monotonic() + PATIENCE)
    return faults


def test_a_requeue_that_failed_is_corrected(tmp_path):
    environ = {"RANKRUN_STATE_DIR": str(tmp_path)}
    promise, failure = (Finding(code, "warning", code) for code in ("job-requeued", "not-requeued"))
    with WebhookServer() as server:
        receivers = make_receivers(JobName("train.py"), str, None, server.url, str(tmp_path / "job.prom"))
        recorder = RunRecorder(RunDirectory(environ, "train.py"), receivers)

        def is_listed_as_requeued():
            assert recorder.close() == []
            (run,), _ = read_runs(environ)
            return ListedRun.read(run).to_json()["requeued"]

        async def run_job():
            recorder.open(lambda: None)
            await recorder.end(Report(JobResult("ok", 0), (), remarks=(promise,)))

        asyncio.run(run_job())
        assert is_listed_as_requeued()
        recorder.end_again(Report(JobResult("ok", 0), (), remarks=(failure,)))
        assert not is_listed_as_requeued()
    assert [(each["event"], each["code"], each["requeued"]) for each in server.events] == [
        ("warning", "job-requeued", True),
        ("end", None, True),
        ("warning", "not-requeued", False),
        ("end", None, False),
    ]


def test_a_full_queue_loses_warnings_and_counts_them(monkeypatch):
    for name in ("_BACKLOG_SECONDS", "LAST_DELIVERY_SECONDS"):
        monkeypatch.setattr(delivery, name, PATIENCE)
    with WebhookServer((503, {}, b"")) as server:  # the queue fills while the first event awaits its retry
        outbox, faults = Outbox(Webhook(server.url)), []
        outbox.open(faults.append)
        for kind in ("start", "failure", *["warning"] * (MAX_WAITING + 7), "end"):
            outbox.post(event(kind))
        outbox.close(time.monotonic() + PATIENCE)
    kinds = [each["event"] for each in server.events[1:]]
    assert (kinds[:2], kinds[-1]) == (["start", "failure"], "end")
    assert len(kinds) + server.events[-1]["dropped"] == MAX_WAITING + 10
    assert len(faults) == 1


def test_the_end_is_sent_although_an_earlier_event_hangs(monkeypatch):
    with WebhookServer("hang") as server:
        outbox, faults = Outbox(Webhook(server.url)), []
        monkeypatch.setattr(delivery, "_BACKLOG_SECONDS", 0.0)
        outbox.open(faults.append)
        outbox.post(event("start"))
        eventually(lambda: server.events)
        outbox.post(event("failure"))
        outbox.post(event("end"))
        outbox.close(time.monotonic() + PATIENCE)
    assert [(each["event"], each["dropped"]) for each in server.events] == [("start", 0), ("end", 2)]
    assert faults == ["the webhook failed, which does not affect the job: it did not answer in time"]


def test_a_temporary_error_is_retried_in_silence():
    with WebhookServer((429, {"Retry-After": "1"}, b"")) as server:
        assert deliver(Webhook(server.url), "start", "end") == []
    assert [each["event"] for each in server.events] == ["start", "start", "end"]


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((404, {}, b"channel_not_found"), "HTTP status 404 (channel_not_found)"),
        ((404, {}, f"Cannot POST /{KEY}".encode()), "HTTP status 404"),
        ((503, {"Retry-After": "3600"}, b""), "HTTP status 503"),
        ((302, {"Location": "/elsewhere"}, b""), "redirects are not followed, so give the final URL"),
    ],
)
def test_a_lasting_error_is_said_once_and_not_retried(answer, said):
    with WebhookServer(answer, answer) as server:
        (fault,) = deliver(Webhook(server.url), "start", "end")
    assert fault.endswith(said)
    assert [request.path for request in server.requests] == [f"/{KEY}"] * 2


def test_a_closed_port_is_named_without_the_url():
    with WebhookServer() as server:
        pass
    with pytest.raises(DeliveryError, match=r"^cannot reach it: connection refused$") as caught:
        Webhook(server.url).send(b"{}", never)
    assert caught.value.may_retry


def test_a_login_becomes_a_header_and_loopback_needs_no_proxy(monkeypatch):
    with WebhookServer() as server, WebhookServer() as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        Webhook(f"http://me:p%40ss@{server.address}/é?a=b%20c#d").send(b"{}", never)
    (request,) = server.requests
    assert (request.path, request.headers["Authorization"]) == ("/%C3%A9?a=b%20c", "Basic bWU6cEBzcw==")
    assert (request.headers["Content-Type"], proxy.requests) == ("application/json", [])


def test_another_host_is_reached_through_the_proxy(monkeypatch):
    with WebhookServer() as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        monkeypatch.setenv("no_proxy", "")
        Webhook("http://chat.invalid/a").send(b"{}", never)
    assert [request.path for request in proxy.requests] == ["http://chat.invalid/a"]


def test_a_command_need_not_read_its_input_and_prints_nothing(capfd):
    EventCommand("head -c 300000 /dev/zero; echo chatter >&2").send(b"x" * 1_000_000, never)
    assert capfd.readouterr() == ("", "")


def test_a_command_that_fails_is_quoted_and_not_retried(tmp_path):
    (fault,) = deliver(EventCommand(f"cat >> {tmp_path}/events; echo no mailer >&2; exit 3"), "start", "end")
    assert fault.endswith("it exited with 3 (its last error line: no mailer)")
    assert len((tmp_path / "events").read_text().splitlines()) == 2


def test_a_command_that_hangs_is_killed_with_its_descendants(tmp_path):
    pids = tmp_path / "pids"
    pids.touch()
    command = EventCommand(f"sleep 600 & echo $! >> {pids}; setsid sleep 600 & echo $! >> {pids}; wait")
    with pytest.raises(DeliveryError, match="did not finish in time"):
        command.send(b"{}", lambda: pids.read_text().count("\n") == 2)

    def is_gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, pids.read_text().split())))


def test_a_bug_in_one_delivery_does_not_end_the_others():
    class Buggy:
        name, ended = "the receiver", threading.Event()

        def send(self, body, is_late):
            if b'"end"' not in body:
                raise ZeroDivisionError
            self.ended.set()

    (fault,) = deliver(Buggy(), "start", "end")
    assert "ZeroDivisionError" in fault
    assert Buggy.ended.is_set()
