"""The root cause of a failed job, from how its ranks ended."""

from rankrun.core.rank_state import RankState
from rankrun.diagnose.root_cause import find_root_cause


def test_only_the_first_kinds_of_failure_get_a_finding_each():
    ending = find_root_cause([RankState(rank, "a", returncode=10 + rank) for rank in range(6)])
    assert [(finding.code, finding.severity, finding.ranks) for finding in ending.findings] == [
        ("rank-exited", "error", (0,)),
        ("rank-exited", "warning", (1,)),
        ("rank-exited", "warning", (2,)),
        ("more-failures", "warning", (3, 4, 5)),
    ]
    assert ending.exit_code == 10
    assert "rank 5 (a) exited with code 15" in ending.findings[-1].message
