"""Secrets reach no report, message, page or file of rankrun's."""

import pytest

KEY = "q7ZrX2m9Kd4wVb8n5Ty3Hs6Lp1Gc0Fj7Ue2Ra9Wo"


def everything_written(lab, job):
    files = [path for path in (lab.folder / ".state").rglob("*") if path.is_file()]
    files += lab.folder.glob("*.html")
    return "\n".join([job.out, job.err, str(job.report), *(path.read_text() for path in files)])


def test_the_last_good_run_keeps_and_shows_no_secret(lab):
    def run(word, exits):
        env = {
            "FAIL": str(exits),
            "MYSQL_PWD": f"{word}1",
            "REDIS_URL": f"redis://:{word}2@db:6379/0",
            "ALERTS": f"https://hooks.slack.com/services/T0/B0/{word}3",
            "ANYTHING": f"{word}4",
        }
        words = f"--html page.html --flag login={word}5 job.py --queue redis://:{word}6@db"
        return lab.run(words, env=env, exits=exits)

    lab.script("sys.exit(int(os.environ['FAIL']))")
    run("swordfish", 0)
    job = run("goldfish", 1)
    changes = job.report["findings"][1]["message"]
    assert all(name in changes for name in "MYSQL_PWD REDIS_URL ALERTS ANYTHING login --queue".split())
    assert "FAIL: 0 -> 1" in changes
    assert "fish" not in everything_written(lab, job)


def test_a_secret_at_the_cut_of_a_caught_exception_is_masked(lab):
    lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            if rank == 1:
                raise ValueError("." * 264 + os.environ["WANDB_API_KEY"])
            dist.all_reduce(torch.ones(1))
        except ValueError:
            dist.barrier()
    """)
    job = lab.start("--nproc-per-node 2 --no-preflight --html page.html job.py", env={"WANDB_API_KEY": KEY})
    assert "ValueError" in str(job.report["findings"]), job
    assert KEY[:8] not in everything_written(lab, job)


def test_a_secret_at_the_cut_of_a_long_traceback_is_masked(lab):
    lab.script("raise ValueError(os.environ['WANDB_API_KEY'] * 4000)")
    findings = str(lab.run("job.py", env={"WANDB_API_KEY": KEY}, exits=1).report["findings"])
    assert "ValueError" in findings
    assert not any(KEY[start : start + 6] in findings for start in range(len(KEY) - 5))


@pytest.mark.parametrize("given", ["--env ANYTHING=swordfish", "--flag login=swordfish"])
def test_a_dry_run_shows_only_listed_values(lab, given):
    job = lab.run(f"--dry-run {given} --env NCCL_ALGO=Ring job.py")
    assert "NCCL_ALGO=Ring" in job.out
    assert "<hidden " in job.out
    assert "swordfish" not in job.out
