"""Which processes a compiled JAX program exchanges data with."""

import pytest

from rankrun.inrank.compat.jax.programs import cross_process_collectives


def partners(groups, processes, me):
    hlo = f"  %sum = f32[4]{{0}} all-reduce(%x), channel_id=1, replica_groups={groups}, to_apply=%add"
    found = cross_process_collectives("step", hlo, processes, me)
    return found and found[0]


def test_a_collective_among_one_process_devices_needs_no_peer():
    assert partners("{{0,1},{2,3}}", [0, 0, 1, 1], 0) is None
    assert partners("{}", [0, 0, 1, 1], 0) == [0, 1]


def test_a_group_of_one_replica_with_a_channel_spans_its_partitions():
    assert partners("{{0}}, channel_id=1", [0, 1], 0) == [0, 1]
    assert partners("{{0}}, channel_id=1, use_global_device_ids=true", [0, 1], 0) is None


def test_an_exchange_between_slices_needs_all_the_programs_processes():
    line = 'send(%x), frontend_attributes={_xla_host_transfer_handler_name="xla_megascale_runtime"}'
    assert cross_process_collectives("step", line, [0, 0, 1, 2], 1)[0] == [0, 1, 2]


def test_an_unknown_spelling_is_not_guessed_at():
    with pytest.raises(ValueError, match="unknown replica groups"):
        partners("ring(4)", [0, 1], 0)
