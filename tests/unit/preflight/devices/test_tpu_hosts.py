import os

import pytest

from harness import require
from rankrun_preflight.hardware import kernel

MASK = "TPU_VISIBLE_CHIPS"
LOCK = "tmp/libtpu_lockfile"


def v6e(host, groups=(0, 1, 2, 3)):
    host.pci("0000:00:03.0", "0x0042", group=9)  # Google's network card
    for chip, group in enumerate(groups):
        host.pci(f"0000:00:{4 + chip:02x}.0", "0x006f", group=group)


@pytest.mark.parametrize(
    ("device", "subsystem", "family"),
    [
        ("0x0027", "0x004e", "v2"),
        ("0x0027", "0x004f", "v3"),
        ("0x005e", "0x0000", "v4"),
        ("0x0063", "0x0000", "v5e"),
        ("0x0062", "0x0000", "v5p"),
        ("0x006f", "0x0000", "v6e"),
    ],
)
def test_families(device, subsystem, family, host):
    for chip in range(4):
        host.pci(f"0000:00:0{4 + chip}.0", device, subsystem)
    inventory = host.inventory()
    assert (inventory.kind, inventory.family, inventory.count) == ("tpu", family, 4)
    assert host.findings(4, "xla") == host.findings(1, "jax", drives_many=True) == {}
    assert host.result.note == f"4 x TPU {family}"


def test_look_alikes_are_not_tpus(host):
    host.pci("0000:00:03.0", "0x0042")
    host.pci("0000:00:04.0", "0x006f", vendor="0x8086")
    assert host.inventory().kind == "cpu"


def test_a_7x_chip_has_two_functions_and_may_have_two_owners(host):
    for group in range(8):
        host.pci(f"0000:00:0{4 + group // 2}.{group % 2}", "0x0076", group=group)
    assert host.inventory().describe() == "4 x TPU v7x"
    assert host.findings(4, "xla") == host.findings(8, "xla") == {}
    assert host.findings(8, "xla", {MASK: "0,1,2,3,4,5,6,7"}) == {}
    assert host.findings(9, "xla") == {"too-many-ranks": "error"}


def test_a_chip_has_one_owner(host):
    v6e(host)
    assert host.findings(8, "xla") == {"too-many-ranks": "error"}
    assert host.findings(4, "xla", {MASK: "0,1"}) == {"too-many-ranks": "error"}
    assert host.findings(8, "none") == {"too-many-ranks": "warning"}
    assert host.findings(8, "torch", needs_device=False) == {}


@pytest.mark.parametrize("mask", ["0-3", "0,0", "0,4", "all"])
def test_a_bad_mask_only_warns(mask, host):
    v6e(host)
    assert host.findings(4, "xla", {MASK: mask}) == {"device-mask-invalid": "warning"}


def test_a_container_has_only_the_chips_whose_nodes_it_has(host):
    v6e(host)
    for group in (0, 1, 3):
        (host.root / f"dev/vfio/{group}").unlink()
    assert host.inventory().count == 1
    assert host.findings(1, "xla") == host.findings(1, "xla", {MASK: "2"}) == {}


def test_a_held_chip_refuses_only_a_job_that_takes_it(host):
    v6e(host)
    host.process(41, "python old.py", "/dev/vfio/3", "/dev/vfio/vfio")
    host.process(42, "dpdk", "/dev/vfio/9", "/dev/vfio/vfio", "/dev/vfio/30")
    assert host.findings(4, "xla") == host.findings(1, "jax", drives_many=True) == {"device-held": "error"}
    assert "TPU chip 3: pid 41 of root: python old.py" in host.text
    assert "dpdk" not in host.text
    assert host.findings(4, "xla", needs_device=False) == {"device-held": "warning"}
    assert host.findings(3, "xla") == host.findings(2, "xla", {MASK: "0,1"}) == {}
    assert host.findings(4, "jax", may_use_device=False) == {}


def test_up_to_v4_the_nodes_are_accel(host):
    host.pci("0000:00:04.0", "0x005e")
    host.process(41, "python old.py", "/dev/accel0")
    assert host.findings(1, "xla") == {"device-held": "error"}


def test_a_held_chip_of_doubtful_number_only_warns(host):
    v6e(host, groups=(3, 2, 1, 0))
    host.process(41, "python old.py", "/dev/vfio/3")
    assert host.findings(1, "xla")["device-held"] == "warning"
    assert host.findings(1, "xla", {MASK: "0"}) == {"device-held": "warning"}
    assert host.findings(4, "xla") == {"device-held": "error"}


def test_a_real_process_with_a_file_open(host, hold):
    node = host.write("dev/accel0")
    host.link("proc", "/proc")
    process = hold(node)
    assert kernel.openers([str(node)], host.root) == {str(node): [process.pid]}
    holder = kernel.holder(process.pid, {}, host.root)
    assert holder.user == kernel.user_name(os.getuid())
    assert (holder.command[:6], len(holder.command)) == ("python", kernel.MAX_COMMAND)
    process.communicate()
    assert kernel.openers([str(node)], host.root) == {str(node): []}


def test_commands_lose_secrets_and_escapes(host):
    command = kernel.holder(
        1, {"MY_SECRET": "swordfish"}, host.root, "sh -c 'a --password pw swordfish \x1b[2J'"
    ).command
    assert [part for part in (" pw", "swordfish", "\x1b") if part in command] == []


def test_a_real_lock(host, hold):
    require(os.path.exists("/proc/locks"), "this kernel has no /proc/locks")
    v6e(host)
    host.link("proc", "/proc")
    process = hold(host.write(LOCK), "lockf")
    assert host.findings(1, "jax", drives_many=True) == {"tpu-lock-held": "error"}
    assert f"pid {process.pid} " in host.text
    assert host.findings(1, "none") == {"tpu-lock-held": "warning"}
    assert host.findings(4, "xla") == host.findings(4, "jax") == {}
    for name, value in {
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
        "TPU_LOAD_LIBRARY": "1",
    }.items():
        assert host.findings(1, "jax", {name: value}, drives_many=True) == {}
    assert host.findings(1, "jax", {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, drives_many=True)
    process.communicate()
    assert host.findings(1, "jax", drives_many=True) == {}


@pytest.mark.parametrize("lock", ["", "flock"])
def test_an_open_file_or_another_kind_of_lock_does_not_stop_libtpu(lock, host, hold):
    v6e(host)
    host.link("proc", "/proc")
    hold(host.write(LOCK), lock)
    assert host.findings(1, "jax", drives_many=True) == {}


def test_the_same_inode_on_another_disk_is_not_the_lock(host):
    v6e(host)
    lock = host.write(LOCK)
    host.write("proc/locks", f"1: POSIX  ADVISORY  WRITE 41 fff:ff:{lock.stat().st_ino} 0 EOF")
    assert host.findings(1, "jax", drives_many=True) == {}
    host.process(41, "python old.py", lock)
    assert host.findings(1, "jax", drives_many=True) == {"tpu-lock-held": "error"}


def test_another_users_stale_lock_warns(host, monkeypatch):
    v6e(host)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root could open any real file
    assert host.findings(1, "jax", drives_many=True) == {}
    host.write(LOCK)
    assert host.findings(1, "jax", drives_many=True) == {"tpu-lock-stale": "warning"}
