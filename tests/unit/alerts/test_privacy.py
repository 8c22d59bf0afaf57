"""The receivers' options stay in the process that was given them."""

from dataclasses import replace

import pytest

from rankrun.config import jobfile
from rankrun.config.planning import rank_environment
from rankrun.config.remote import make_remote_plan
from rankrun.config.settings import Settings
from rankrun.core.report import UsageError
from rankrun_preflight.redaction import Redactor

URL = "https://chat.invalid/a/long/way/to/xyzzy"
ALLOCATION = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a,b"}


@pytest.mark.parametrize("platform", [{"hosts": ["a,b"]}, {}], ids=["ssh", "slurm"])
@pytest.mark.parametrize("source", ["option", "variable", "job file"])
def test_a_driver_sends_no_receiver_to_its_hosts(scratch, source, platform):
    given = {"webhook": URL, "on_event": "tell xyzzy", "metrics_file": "/xyzzy.prom"}
    raw, environ = dict(platform), dict(ALLOCATION)
    if source == "option":
        raw.update({key: [value] for key, value in given.items()})
    elif source == "variable":
        environ.update({f"RANKRUN_{key.upper()}": value for key, value in given.items()})
    else:
        text = "".join(f'{key} = "{value}"\n' for key, value in given.items())
        raw["config"] = [str(scratch.write("job.toml", text))]
    settings = Settings(raw, environ)
    plan = make_remote_plan(settings, ["train.py"], check_only=False)
    assert "xyzzy" not in repr((plan.job, plan.remote_hosts, rank_environment(settings)))
    assert {key: getattr(settings, key) for key in given} == given


def test_the_ranks_get_the_url_only_by_name():
    settings = Settings({"env": ["RANKRUN_WEBHOOK"]}, {"RANKRUN_WEBHOOK": URL})
    assert rank_environment(settings)["RANKRUN_WEBHOOK"] == URL


def test_the_url_is_masked_whatever_it_looks_like():
    Settings({"webhook": [URL]}, {})
    assert "xyzzy" not in Redactor({}).scrub(f"{URL} failed with url: /a/long/way/to/xyzzy")


@pytest.mark.parametrize(
    "url",
    [
        "file:///xyzzy",
        "a.invalid/xyzzy",
        "http:///xyzzy",
        "http://a:xyzzy/",
        "http://[xyzzy",
        "http://a/x yzzy",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match=r"^--webhook: .*URL") as caught:
        _ = Settings({"webhook": [url]}, {}).webhook
    assert "yzzy" not in str(caught.value)


def test_the_rest_of_a_job_file_keeps_its_meaning_and_its_lines(scratch):
    lines = [
        "# webhook = 'https://xyzzy.invalid'",
        'on-event = """\ntell a.xyzzy.b\n"""',
        "args = ['#kept', 0.1]",
        "max_restarts = 3",
        "[flags]\nfused = {value = 2, ranks = [0, 1]}",
        "[env]\non_event = 'k\u00e9pt'",
    ]
    job = jobfile.load(path := str(scratch.write("job.toml", "\n".join(lines))))
    assert "xyzzy" not in job.for_hosts
    del job.options["on_event"]
    assert jobfile.load(path, job.for_hosts) == replace(job, for_hosts=None)
    assert job.options["max_restarts"][0].source.endswith("job.toml:6: max_restarts")
