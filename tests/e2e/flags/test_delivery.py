"""Feature flags, from their declaration to the ranks."""

import pytest

from rankrun import flags


def test_flags_arrive_typed_and_gated(lab):
    lab.script("""
        from rankrun import flags
        values = [flags.get(name) for name in ("steps", "lr", "name", "profile")]
        print(json.dumps([rank, values, flags.here("profile")]))
    """)
    lab.write("job.toml", '[flags]\nlr = 0.5\nname = "a"\n')
    job = lab.run(
        "--config job.toml --nproc 3 --flag steps=3 --flag lr=1 --flag name=7 --gate profile=0,2 job.py"
    )
    assert job.printed == [[rank, [3, 1.0, "7", True], rank != 1] for rank in range(3)]
    assert isinstance(job.printed[0][1][1], float)


def test_a_program_gets_them_as_environment_variables(lab):
    echo = 'echo "$RANK $RANKRUN_FLAG_MY_NOTE $RANKRUN_HERE_MY_NOTE"'
    job = lab.run("--nproc 2 --flag 'my-note=$(x); y' --gate my_note=1 --no-python sh -c", echo)
    assert sorted(job.out.splitlines()) == ["0 $(x); y 0", "1 $(x); y 1"]


def test_a_value_of_the_wrong_type_is_refused(lab):
    lab.write("job.toml", "[flags]\nsteps = 1\n")
    assert "expected an integer" in lab.run("--config job.toml --flag steps=many x.py", exits=2).err


def test_nodes_with_different_flags_are_refused_even_without_preflight(lab):
    for node in lab.nodes("--flag fast=1 --no-python true", "--no-preflight --no-python true"):
        assert node.ends(78).cause["code"] == "flags-differ"


def test_a_differing_flag_shows_its_value_only_if_that_is_harmless(lab):
    flags = "--flag mode={0}fast --flag peer={0}swordfish --no-python true"
    for node in lab.nodes(flags.format("a"), flags.format("b")):
        assert {finding["code"] for finding in node.ends(78).report["findings"]} == {"flags-differ"}
        assert "bfast" in node.err
        assert "swordfish" not in node.err + str(node.report)


IDENTITY = """
    names = ("RANKRUN_RUN_ID", "RANKRUN_START_TIME", "PYTHONHASHSEED")
    print(json.dumps([*map(os.environ.get, names), hash("a")]))
"""


@pytest.mark.parametrize("seed", [{}, {"PYTHONHASHSEED": "0"}])
def test_all_ranks_share_one_id_start_time_and_hash_seed(lab, seed):
    lab.script(IDENTITY)
    nodes = [node.ends() for node in lab.nodes("--nproc 2 job.py", "job.py", env=[{}, seed])]
    first, *others = nodes[0].printed + nodes[1].printed
    run = nodes[1].report["run"]
    assert others == [first, first]
    assert first[:3] == [run["id"], str(run["start_time"]), seed.get("PYTHONHASHSEED", str(run["hash_seed"]))]


def test_nodes_that_set_different_hash_seeds_get_a_warning(lab):
    seeds = [{"PYTHONHASHSEED": seed} for seed in "12"]
    for node in lab.nodes(*["--no-python true"] * 2, env=seeds):
        findings = node.ends().report["findings"]
        assert [(each["code"], each["severity"]) for each in findings] == [("hash-seed-differs", "warning")]


@pytest.mark.ranks(2, gate={"profile": 0})
def test_a_gated_profiler_runs_its_collective_on_every_rank(dist, rank):
    import torch

    with flags.gated("profile", torch.profiler.profile) as profiler:
        dist.all_reduce(total := torch.ones(1))
    assert (total.item(), profiler is not None) == (2, rank == 0)
