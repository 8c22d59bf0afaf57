import subprocess

import pytest


def fake_torch(lab, directory, version):
    lab.write(f"{directory}/torch-{version}.dist-info/METADATA", f"Name: torch\nVersion: {version}\n")
    return {"PYTHONPATH": directory}


@pytest.mark.parametrize(
    ("words", "code", "hint"),
    [
        ("trian.py", "script-missing", "did you mean train.py?"),
        ("-m trian", "script-missing", "did you mean train?"),
        ("-m train.py", "script-missing", "drop -m"),
        ("rehearse train.py", "script-missing", "put rehearse first"),
        ("stauts", "script-missing", "did you mean rankrun status?"),
        ("echo", "script-missing", "--no-python"),
        ("--no-python nowhere", "script-missing", "cannot find the program"),
        ("--no-python ./crlf.sh", "script-missing", "line endings"),
        ("broken.py", "syntax-error", "broken.py:2"),
        ("-m broken", "syntax-error", "broken.py:2"),
    ],
)
def test_a_script_that_cannot_start_is_reported_once(lab, words, code, hint):
    lab.write("train.py", "")
    lab.write("broken.py", "x = 1\nif x\n")
    lab.write("crlf.sh", "#!/bin/sh\r\necho\r\n", executable=True)
    job = lab.run(f"--nproc 8 {words}", exits=78)
    assert (job.report["outcome"], job.cause["code"]) == ("refused", code)
    assert job.err.count(hint) == 1
    assert len(job.err.splitlines()) < 15


@pytest.mark.parametrize(
    "source",
    [b"\xef\xbb\xbfprint('ok')\r\n", b"# coding: latin-1\nprint('ok')  # \xe9\n", b"print('ok'); '\\d'\n"],
)
def test_odd_but_valid_scripts_run(lab, source):
    (lab.folder / "job.py").write_bytes(source)
    assert lab.run("job.py").out == "ok\n"


def test_a_script_from_a_pipe_is_left_unread(lab):
    job = lab.start("/dev/stdin", stdin=subprocess.PIPE)
    job.process.communicate(b"print('ok')")
    assert job.ends().out == "ok\n"


@pytest.mark.parametrize(
    ("odd", "code"),
    [
        ("other.py --lr 1", "script-differs"),
        ("job.py --lr 2", "arguments-differ"),
        ("gone.py --lr 1", "script-missing"),
    ],
)
def test_the_node_that_differs_is_named_and_no_rank_starts(lab, odd, code):
    lab.script("touch('ran')")
    lab.script("touch('ran')  # edited", "other.py")
    for node in lab.nodes("job.py --lr 1", f"--nproc 2 {odd}", "job.py --lr 1"):
        assert (node.ends(78).cause["code"], node.cause["ranks"]) == (code, [1, 2])
    assert not (lab.folder / "ran").exists()


def test_expected_differences_pass(lab):
    copy = lab.folder / "copy.py"
    copy.write_bytes(lab.script("").read_bytes().replace(b"\n", b"\r\n"))
    for node in lab.nodes("job.py --node_rank 0 --lr 1", "copy.py --lr=1 --node_rank 1"):
        assert node.ends().report["checks"]["symmetry"] == "pass"


@pytest.mark.parametrize(
    ("version", "options", "status", "code"),
    [("2.1.0", "", "fail", 78), ("2.2.0+cpu", "", "warn", 0), ("2.2.0+cpu", "--strict", "fail", 78)],
)
def test_framework_versions(lab, version, options, status, code):
    lab.script("if False: import torch")
    env = [fake_torch(lab, "a", "2.2.0"), fake_torch(lab, "b", version)]
    for node in lab.nodes("job.py", "job.py", env=env, options=f"--skip reachability {options}"):
        assert (node.ends(code).report["checks"]["symmetry"], node.cause["code"]) == (
            status,
            "version-differs",
        )


def test_a_finding_can_be_skipped_by_its_code(lab):
    lab.script("")
    for node in lab.nodes("job.py --lr 1", "job.py --lr 2", options="--skip arguments-differ"):
        assert node.ends().report["findings"] == []


def test_secrets_stay_out_of_reports_and_messages(lab):
    lab.script("raise ValueError(os.environ['HF_TOKEN'] + sys.argv[2])")
    env = [{"HF_TOKEN": "hunter22"}] * 2
    for node in lab.nodes("job.py --api-key swordfish0", "job.py --api-key swordfish1", env=env):
        assert node.ends(1).cause["code"] == "rank-raised"
        assert not any(secret in f"{node.err}{node.report}" for secret in ("hunter22", "swordfish"))
