"""Known issues and the last good run in real launches. Their rules are tested beside their code."""

SITE = """
    [[issue]]
    id = "bad-fabric"
    when = ["variable FABRIC == old"]
    refuse = true
    message = "the old fabric stalls"
    fix = "use the new one."
"""


def test_a_sites_entry_refuses_only_what_it_describes(lab):
    site = {"RANKRUN_KNOWN_ISSUES": str(lab.write("site.toml", SITE))}
    assert lab.run("--env FABRIC=old --no-python true", env=site, exits=78).cause["code"] == "bad-fabric"
    assert lab.run("--env FABRIC=new --no-python true", env=site).report["checks"]["known-issues"] == "pass"
    lab.run("--env FABRIC=old --skip bad-fabric --no-python true", env=site)


def test_a_bad_site_file_is_wrong_usage(lab):
    lab.write("site.toml", SITE.replace("when", "wen"))
    assert "did you mean when?" in lab.run("--known-issues site.toml --no-python true", exits=2).err


def test_versions_are_those_of_the_ranks_interpreter(lab):
    lab.write("site/torch_xla-2.1.0.dist-info/METADATA", "Name: torch-xla\nVersion: 2.1.0\n")
    lab.script("if False: import torch_xla")
    job = lab.run("check --skip reachability --env PYTHONPATH=site job.py")
    assert job.cause["code"] == "torch-xla-mismatch"


def test_contradictory_compiler_flags_warn(lab):
    flags = {"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_autotune_level=4"}
    assert lab.run("--no-python true", env=flags).cause["code"] == "compiler-flags-conflict"


def test_a_failure_shows_what_has_changed_since_the_last_good_run(lab):
    lab.script("sys.exit(os.environ['NCCL_ALGO'] == 'Tree' or os.path.exists('broken'))")
    assert len(lab.run("job.py", env={"NCCL_ALGO": "Tree"}, exits=1).report["findings"]) == 1
    lab.run("--flag fast=1 job.py", env={"NCCL_ALGO": "Ring"})
    cause, changes = lab.run("--flag fast=2 job.py", env={"NCCL_ALGO": "Tree"}, exits=1).report["findings"]
    assert (cause["code"], changes["code"]) == ("rank-exited", "changed-since-last-good")
    assert "NCCL_ALGO: Ring -> Tree" in changes["message"]
    assert "fast: 1 -> 2" in changes["message"]
    lab.write("broken", "")
    assert len(lab.run("--flag fast=1 job.py", env={"NCCL_ALGO": "Ring"}, exits=1).report["findings"]) == 1
