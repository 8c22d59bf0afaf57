"""Whether the devices that a probe has used are free again."""

import errno
import os

import pytest

from rankrun_preflight.hardware.inventory import has_new_holder


@pytest.fixture
def before(host):
    for chip in range(2):
        host.pci(f"0000:00:0{chip + 4}.0", "0x006f", group=chip)
    return host.inventory()


def test_a_process_that_still_has_a_chip(host, before):
    assert not has_new_holder(before, {}, host.root)
    host.process(77, "python", "/dev/vfio/1")
    assert has_new_holder(before, {}, host.root)
    assert not has_new_holder(host.inventory(), {}, host.root)


@pytest.mark.parametrize(("number", "is_held"), [(errno.EBUSY, True), (errno.EACCES, False)])
def test_a_chip_that_the_kernel_has_not_let_go(host, before, monkeypatch, number, is_held):
    def refuse(path, *more, native=os.open):
        if "vfio" in str(path):
            raise OSError(number, os.strerror(number))
        return native(path, *more)

    monkeypatch.setattr(os, "open", refuse)
    assert has_new_holder(before, {}, host.root) == is_held
