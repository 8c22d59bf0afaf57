import pytest

FAILS_ONCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if (rank, attempt) == (1, 0):
        raise RuntimeError("flaky")
    dist.all_reduce(total := torch.ones(1))
    print(json.dumps([attempt, total.item()]))
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("nodes", [["--nproc 2"], ["", ""]], ids=["one node", "two nodes"])
def test_a_restart_recovers_real_collectives(lab, nodes):
    lab.script(FAILS_ONCE)
    launchers = [node.ends() for node in lab.nodes(*(f"{own} --max-restarts 1 job.py" for own in nodes))]
    assert [line for launcher in launchers for line in launcher.printed] == [[1, 2], [1, 2]]
    assert launchers[0].report["run"]["restarts"] == 1
    assert launchers[0].err.count("RuntimeError: flaky") == 1


def test_restarts_run_out(lab):
    job = lab.run(
        "--max-restarts 2 --log-dir logs -t 1 --no-python sh -c",
        "echo $TORCHELASTIC_RESTART_COUNT; exit 7",
        exits=7,
    )
    assert job.out == "[default0]:0\n[default0]:1\n[default0]:2\n"
    assert len(list(lab.folder.glob("logs/*/attempt_*/0/stdout.log"))) == 3
    assert [finding["severity"] for finding in job.report["findings"]] == ["error", "warning", "warning"]


def test_a_node_that_had_finished_restarts_too(lab):
    lab.script("""
        print("ran")
        touch(f"ran{rank}")
        if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            wait_for("ran0")
            time.sleep(1)
            sys.exit(1)
    """)
    assert [node.ends().out for node in lab.nodes("job.py", "job.py", options="--max-restarts 1")] == [
        "ran\nran\n"
    ] * 2
