import pytest

from rankrun.config.planning import make_plan
from rankrun.config.remote import make_remote_plan
from rankrun.config.settings import Settings
from rankrun.core.report import UsageError

BATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[1-4]"}
TASK = BATCH | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "SLURM_NODEID": "3", "SLURM_NTASKS": "4"}
MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"SIZE": "2", "RANK": "0", "LOCAL_SIZE": "1", "LOCAL_RANK": "0"}.items()
}


def plan(environ=None, **options):
    typed = {key: [str(value)] for key, value in {"spare_nodes": 1, "max_restarts": 1, **options}.items()}
    settings = Settings(typed, environ or {})
    return make_remote_plan(settings, ["x.py"], False) or make_plan(settings, ["x.py"], False)


@pytest.mark.parametrize(
    ("environ", "hosts"), [(None, {"hosts": "gpu[1-4]"}), (BATCH, {})], ids=["ssh", "slurm"]
)
def test_spares_come_on_top_of_nnodes_or_else_out_of_the_hosts(environ, hosts):
    sizes = [plan(environ, **hosts, **nnodes) for nnodes in ({}, {"nnodes": 2})]
    assert [(len(each.remote_hosts.hosts), each.min_nnodes) for each in sizes] == [(4, 3), (3, 2)]


@pytest.mark.parametrize(
    ("environ", "options"),
    [
        (TASK, {}),
        (TASK, {"nnodes": 3}),
        (None, {"nnodes": 3, "node_rank": 3}),
        (None, {"nnodes": 3, "rdzv_backend": "c10d", "rdzv_endpoint": "localhost"}),
    ],
)
def test_a_launcher_counts_the_spares_in_its_rendezvous(environ, options):
    rendezvous = plan(environ, **options).rendezvous
    assert (rendezvous.nnodes, rendezvous.working_nodes) == (4, 3)


@pytest.mark.parametrize(
    ("environ", "options", "words"),
    [
        (None, {}, "no other hosts"),
        (None, {"hosts": "a"}, "none would be left"),
        (TASK, {"spare_nodes": 4}, "none would be left"),
        (None, {"hosts": "a,b", "max_restarts": 0}, "add --max-restarts"),
        (None, {"hosts": "a,b", "nnodes": 2}, "2 nodes and 1 spare, and only 2 are listed"),
        (BATCH, {"nnodes": 4}, "4 nodes and 1 spare, and the SLURM job has 4"),
        (TASK, {"nnodes": 4}, "4 nodes and 1 spare, but slurm started 4"),
        (None, {"hosts": "a,b,c", "nnodes": "1:2"}, "elastic"),
        (TASK | {"SLURM_NTASKS": "8"}, {}, "one task on each host"),
        (None, {"tpu": "pod", "zone": "z"}, "spares work under SLURM"),
        (None, {"platform": "ray"}, "spares work under SLURM"),
        (MPI, {}, "spares work under SLURM"),
    ],
)
def test_spares_that_cannot_work_are_a_usage_error(environ, options, words):
    with pytest.raises(UsageError, match=words):
        plan(environ, **options)
