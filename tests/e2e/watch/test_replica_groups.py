"""The spellings of replica groups in HLO. Reading them needs numpy, which a JAX rank has."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankrun.inrank.compat.jax.programs import cross_process_collectives


@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.data())
def test_all_spellings_of_replica_groups_agree(rows, columns, along_rows, data):
    grid = np.arange(rows * columns).reshape(rows, columns)
    groups = (grid if along_rows else grid.T).tolist()
    me = data.draw(st.integers(0, grid.size - 1))
    spellings = [
        str(groups).replace("[", "{").replace("]", "}").replace(" ", ""),
        f"[{len(groups)},{len(groups[0])}]<=[{rows},{columns}]" + ("" if along_rows else "T(1,0)"),
        f"mesh['a'={rows},'b'={columns}] {{'{'b' if along_rows else 'a'}'}}",
    ]
    mine = next(group for group in groups if me in group)
    for spelling in spellings:
        hlo = f"  %sum = f32[4]{{0}} all-reduce(%x), channel_id=1, replica_groups={spelling}, to_apply=%add"
        found = cross_process_collectives("step", hlo, list(range(grid.size)), me)
        assert (found and found[0]) == (mine if mine[1:] else None)
