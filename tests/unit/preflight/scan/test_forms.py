"""Each form of divergence has its own code, by which a comment can silence it."""

import pytest

from rankrun_preflight.scan import Knowledge, scan

# `{}` ends the line at which the ranks diverge.
EXAMPLES = {
    "divergent-branch": "if rank == 0:{}\n  dist.barrier()",
    "divergent-exit": "if rank == 0:{}\n  sys.exit()\ndist.barrier()",
    "divergent-loop": "for _ in range(rank + 1):{}\n  dist.barrier()",
    "divergent-handler": "try:\n  save()\n  dist.barrier()\nexcept Exception:{}\n  pass",
    "divergent-order": "for name in set(metrics):{}\n  dist.all_reduce(metrics[name])",
}


@pytest.mark.parametrize(("expected", "source"), EXAMPLES.items(), ids=list(EXAMPLES))
def test_a_form_is_reported_and_ignored_by_its_code(scratch, expected, source):
    def codes(comment):
        start = "import sys, torch.distributed as dist\nrank = dist.get_rank()\n"
        script = scratch.write("job.py", start + source.format(comment))
        return [finding.code for finding in scan([str(script)], Knowledge(), None).findings]

    assert codes("") == codes("  # rankrun: ignore[another-code]") == [expected]
    assert codes(f"  # rankrun: ignore[{expected}]") == []
