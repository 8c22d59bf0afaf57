"""Ranks get what the real torchrun gives them."""

import json

import pytest

from harness.launching import RANKRUN, TORCHRUN, free_port

DUMP = """
    seen = [dict(os.environ), sys.argv[2:], sys.path[0]]
    pathlib.Path(f"{sys.argv[1]}{rank}.json").write_text(json.dumps(seen))
"""
# These are chosen afresh for each launch.
FRESH = ("TORCHELASTIC_ERROR_FILE", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


def seen_by_ranks(lab, name, ranks, fresh):
    seen = [json.loads((lab.folder / f"{name}{rank}.json").read_text()) for rank in range(ranks)]
    for environ, _, _ in seen:
        environ.update({name: "set" for name in fresh if environ.get(name)})
        environ["PYTHONPATH"] = environ["PYTHONPATH"].rpartition("/rankrun/inrank/site:")[2]
        for name in [name for name in environ if name.startswith("RANKRUN_") or name == "PYTHONHASHSEED"]:
            del environ[name]
    return seen


@pytest.mark.parametrize(
    ("options", "env"),
    [
        ("--nproc-per-node 2", {}),
        ("--standalone --nproc-per 2 --role trainer --max_restarts=3", {"OMP_NUM_THREADS": "5"}),
        (
            "--virtual-local-rank",
            {"PET_NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "4,6", "PYTHONPATH": "x"},
        ),
    ],
)
def test_one_node(lab, options, env):
    lab.script(DUMP)
    for name, command in (("ours", RANKRUN), ("theirs", TORCHRUN)):
        lab.run(f"{options} job.py {name} --lr=1 '${{local_rank}}' 'a b'", command=command, env=env)
    assert seen_by_ranks(lab, "ours", 2, FRESH) == seen_by_ranks(lab, "theirs", 2, FRESH)


def test_two_nodes_with_unequal_ranks(lab):
    lab.script(DUMP)
    rendezvous = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --rdzv-id job7"
    for name, command in (("ours", RANKRUN), ("theirs", TORCHRUN)):
        nodes = [
            lab.start(
                f"{rendezvous} --node-rank {node} --nproc-per-node {node + 1} job.py {name}", command=command
            )
            for node in range(2)
        ]
        for node in nodes:
            node.ends()
    assert seen_by_ranks(lab, "ours", 3, FRESH[:1]) == seen_by_ranks(lab, "theirs", 3, FRESH[:1])
