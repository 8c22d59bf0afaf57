"""Scripts in the sandbox, in real processes, against the test's own files and loopback servers."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from textwrap import dedent

import pytest

from rankrun.rehearsal.worker.sandbox import kernel

DRIVER = """
import json, os, runpy, sys, tempfile
from rankrun.rehearsal.worker import recorder, sandbox
from rankrun.rehearsal.worker.sandbox import kernel, overlay
from rankrun.rehearsal.worker_config import WorkerConfig

script, directory, rank, allows_network, before = json.loads(sys.argv[1])
exec(before)
config = WorkerConfig(rank, 2, 2, 2, "cpu", "cpu", "cpu", 2**30, 2, allows_network, directory)
recorder.start(config)
sandbox.enter(config)
runpy.run_path(script, run_name="__main__")
"""
PRELUDE = """
import errno, os, shutil, sys
from pathlib import Path

def fails(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except OSError as error:
        return error
    raise AssertionError(f"{function} went through with {arguments}")
"""
NO_KERNEL = "kernel.landlock_version = lambda: 0; kernel.install_seccomp_filter = lambda **_: False"
FIRST_LANDLOCK = "kernel.landlock_version = lambda: 1"
NOBODY = "import pkgutil; os.setgroups([]); os.setgid(65534); os.setuid(65534)"

needs_landlock = pytest.mark.skipif(not kernel.landlock_version(), reason="this kernel has no Landlock")
with_and_without_kernel = pytest.mark.parametrize("before", ["", NO_KERNEL], ids=["kernel", "python"])


class Workspace:
    """A working directory with real files in it, which no rehearsal may change."""

    def __init__(self, top):
        self.top, self.work, self.directory = top, top / "work", top / "private"
        self.directory.mkdir()
        (self.work / "ckpt/old").mkdir(parents=True)
        for name in ("ckpt/model.pt", "ckpt/old/model.pt", "log"):
            (self.work / name).write_text(f"real {name}")
        (self.work / "latest").symlink_to("ckpt")

    def start(self, code, before="", rank=0, allows_network=False, **environment):
        script = self.top / f"script{rank}.py"
        script.write_text(PRELUDE + dedent(code))
        settings = json.dumps([str(script), str(self.directory), rank, allows_network, before])
        return subprocess.Popen(
            [sys.executable, "-c", DRIVER, settings],
            cwd=self.work,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, code, *settings, **more):
        real = self.contents()
        output = finish(self.start(code, *settings, **more))
        assert self.contents() == real
        return output

    def contents(self):
        found = {path: path.lstat() for path in [self.work, *self.work.rglob("*")]}
        return {path: (one.st_mode, one.st_size, one.st_ctime_ns) for path, one in found.items()}

    def messages(self, kind):
        events = map(json.loads, (self.directory / "0.trace").read_text().splitlines())
        return [event["text"] for event in events if event["kind"] == kind]


def finish(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


@pytest.fixture
def workspace():
    # Not pytest's directory, which another user cannot enter and whose name is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="sandbox-") as top:
        yield Workspace(Path(top).resolve())


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.methods.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_POST = do_PUT = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.methods = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


RANDOM_CHANGES = """
    import glob, random

    def write(path, mode):
        with open(path, mode) as file:
            file.write(str(step))

    def tree(directory):
        return [(one.path, content(one)) for one in sorted(os.scandir(directory), key=os.fspath)]

    def content(one):
        return os.readlink(one) if one.is_symlink() else tree(one) if one.is_dir() else Path(one).read_text()

    def from_within(directory):
        os.chdir(directory)
        try:
            write("new", "a")
            return os.path.relpath(os.getcwd(), home), sorted(os.listdir("..")), sorted(os.listdir())
        finally:
            os.chdir(home)

    changes = [
        lambda a, b: write(a, random.choice(["w", "a", "x", "r+"])),
        lambda a, b: os.mkdir(a),
        lambda a, b: os.rmdir(a),
        lambda a, b: os.unlink(a),
        lambda a, b: os.rename(a, b),
        lambda a, b: os.replace(a, b),
        lambda a, b: os.truncate(a, 3),
        lambda a, b: os.symlink(os.path.basename(b), a),
        lambda a, b: shutil.rmtree(a),
        lambda a, b: shutil.copy2(a, b),
        lambda a, b: from_within(a),
        lambda a, b: (Path(a).is_dir(), os.access(a, os.R_OK), sorted(glob.glob(f"{a}/*"))),
    ]
    paths = "ckpt ckpt/old ckpt/model.pt ckpt/old/model.pt ckpt/new latest latest/model.pt latest/old log"
    paths += " new new/old new/model.pt new/old/model.pt ckpt/old/../new"
    random.seed(0)
    for home in sorted(map(os.path.abspath, glob.glob("copy*/work"))):
        os.chdir(home)
        for step in range(30):
            number, pair = random.randrange(len(changes)), random.sample(paths.split(), 2)
            try:
                outcome = changes[number](*pair)
            except OSError as error:
                outcome = "failed" if number in (4, 5) else error.errno  # a rename may have several faults
            print(number, pair, outcome, tree("."))
"""


@pytest.mark.parametrize(
    "before",
    ["", NO_KERNEL, pytest.param(FIRST_LANDLOCK, marks=needs_landlock)],
    ids=["kernel", "python", "first-landlock"],
)
def test_random_changes_look_as_they_do_on_real_files(workspace, before):
    model = shutil.copytree(workspace.work, workspace.top / "model", symlinks=True)
    for number in range(15):
        shutil.copytree(model, workspace.work / f"copy{number}/work", symlinks=True)
    rehearsed = workspace.run(RANDOM_CHANGES, before)
    real = subprocess.check_output(
        [sys.executable, workspace.top / "script0.py"], cwd=workspace.work, text=True
    )
    assert rehearsed.splitlines() == real.splitlines()


@pytest.mark.parametrize("before", ["", NO_KERNEL, NOBODY], ids=["kernel", "python", "unprivileged"])
def test_a_script_reads_back_what_it_wrote(workspace, before):
    if before == NOBODY:
        if os.getuid() or not all(directory.stat().st_mode & 1 for directory in Path(os.__file__).parents):
            pytest.skip("there is no other user to run Python as")
        for path in [workspace.top, *workspace.top.rglob("*")]:
            os.chown(path, 65534, 65534)
    workspace.run(
        """
        import fcntl, io, sqlite3, tarfile, tempfile
        Path("latest/model.pt").write_text("new")
        assert Path("ckpt/model.pt").read_text() == "new"
        with open("log", "a") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            assert log.name == "log" and isinstance(log.buffer.raw, io.FileIO)
            log.write("!")
        assert io.FileIO("log").read() == b"real log!"
        assert fails(open, "missing/file", "w").filename == "missing/file"

        os.chmod("ckpt/old/model.pt", 0o400)
        os.link("ckpt/old/model.pt", "best")
        Path("best").write_text("better")
        assert os.system("mkdir -p out/deep") == 0
        with tarfile.open("out/all.tar", "w") as archive:
            archive.add("ckpt")
        with tempfile.NamedTemporaryFile(dir="ckpt"), tempfile.TemporaryDirectory() as scratch:
            shutil.move("ckpt/old", scratch)
            assert os.listdir(f"{scratch}/old") == ["model.pt"]
        assert os.listdir("ckpt") == ["model.pt"]

        sqlite3.connect("out/runs.db").executescript("create table runs (name); insert into runs values (7)")
        assert sqlite3.connect("file:out/runs.db?mode=ro", uri=True).execute("select * from runs").fetchall()

        assert not __import__("importlib.util").util.find_spec("generated")
        Path("generated.py").write_text("value = 7")
        import generated
        assert generated.value == 7
        """,
        before,
    )
    listed = {os.path.relpath(path, workspace.work) for path in workspace.messages("redirected")}
    assert listed == set(
        "ckpt/model.pt ckpt/old log best out out/deep out/all.tar out/runs.db generated.py".split()
    )


def test_ranks_share_files_and_locks(workspace):
    code = """
        import time
        os.makedirs("out", exist_ok=True)
        for _ in range(50):
            while True:
                try:
                    os.close(os.open("out/lock", os.O_CREAT | os.O_EXCL))
                    break
                except FileExistsError:
                    time.sleep(0.001)
            Path("log").write_text(Path("log").read_text() + ".")
            os.unlink("out/lock")
        if os.environ["RANK"] == "0":
            shutil.rmtree("ckpt")
        while os.path.exists("ckpt/old/model.pt") or Path("log").read_text().count(".") < 100:
            time.sleep(0.01)
    """
    real = workspace.contents()
    for process in [workspace.start(code, rank=rank, RANK=str(rank)) for rank in (0, 1)]:
        finish(process)
    assert workspace.contents() == real


def test_large_files_are_not_copied_and_writes_are_capped(workspace):
    for name in ("overwritten", "renamed", "appended", "updated"):
        with open(workspace.work / name, "wb") as file:
            file.truncate(2**32)
    workspace.run(
        """
        Path("overwritten").write_text("small")
        os.rename("renamed", "previous")
        with open("appended", "a") as appended, open("updated", "r+") as updated:
            appended.write("more")
            updated.write("more")
        assert os.path.getsize("previous") == os.path.getsize("updated") == 2**32
        assert fails(Path("huge").write_bytes, bytes(2**21)).errno == errno.EFBIG

        from rankrun.rehearsal.worker.sandbox import overlay
        overlay._free_bytes = lambda: 0  # the disk is shared with other tests
        assert "a rehearsal writes at most" in str(fails(open, "another", "w"))
        """,
        "overlay.QUOTA_BYTES = 2**20",
    )
    assert sum(path.stat().st_blocks * 512 for path in workspace.directory.rglob("*")) < 2**21
    notes = " ".join(workspace.messages("note"))
    assert "updated is too large to copy" in notes
    assert "a write failed because a rehearsal writes at most" in notes


@needs_landlock
@pytest.mark.parametrize("before", ["", FIRST_LANDLOCK], ids=["kernel", "first-landlock"])
def test_native_code_and_child_processes_cannot_change_real_files(workspace, before):
    workspace.run(
        """
        import ctypes, subprocess
        libc = ctypes.CDLL(None)
        assert libc.open(b"log", os.O_WRONLY) == libc.truncate(b"log", 0) == libc.unlink(b"log") == -1
        for command in ("echo > log", "rm -r ckpt", "mv log other", "touch new", "ln log $TMPDIR/log"):
            assert os.system(command), command
        os.mkdir("out")
        subprocess.run(f"cat {os.getcwd()}/log > copy 2> /dev/null", shell=True, cwd="out")
        assert Path("out/copy").read_text() == "real log"
        """,
        before,
    )


def test_without_landlock_what_cannot_be_redirected_is_refused(workspace):
    workspace.run(
        """
        import _io, posix, subprocess
        assert "Without Landlock" in str(fails(subprocess.run, ["rm", "log"]))
        fails(os.system, "echo > log")
        fails(os.execvp, "rm", ["rm", "log"])
        fails(posix.unlink, "log")
        fails(_io.FileIO, "log", "w")
        assert subprocess.check_output(["uname"]) == b"Linux\\n"
        """,
        NO_KERNEL,
    )
    assert [note.split(",")[0] for note in workspace.messages("note")] == [
        "this kernel has no Landlock",
        "this kernel accepts no seccomp filter",
    ]


@with_and_without_kernel
def test_workers_of_multiprocessing_share_the_overlay(workspace, before):
    workspace.run(
        """
        import multiprocessing

        def work(queue):
            Path("log").write_text(Path("log").read_text() + ".")
            queue.put(None)

        if __name__ == "__main__":
            for context in map(multiprocessing.get_context, ("fork", "spawn")):
                queue = context.Queue()
                context.Process(target=work, args=(queue,)).start()
                queue.get(timeout=60)
            assert Path("log").read_text() == "real log.."
        """,
        before,
    )


@with_and_without_kernel
def test_only_the_rehearsals_own_ports_are_reachable(workspace, server, before):
    workspace.run(
        f"""
        import _socket, socket, urllib.request
        error = fails(urllib.request.urlopen, "http://127.0.0.1:{server.server_port}")
        assert "rehearsal" in str(error) and "--allow-network" in str(error)

        own = socket.create_server(("", 0))
        client = socket.create_connection((socket.gethostname(), own.getsockname()[1]))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.sendall(b"hello")
        assert own.accept()[0].recv(5) == b"hello" and client.family == socket.AF_INET
        assert socket.gethostbyname(socket.gethostname()) == "127.0.0.1" and socket.getfqdn()
        local = socket.socket(socket.AF_UNIX)
        local.bind("socket")
        local.listen()
        socket.socket(socket.AF_UNIX).connect("socket")

        def resolver(*arguments):
            assert arguments[-1] & socket.AI_NUMERICHOST, "a query would be sent"
            raise socket.gaierror
        _socket.getaddrinfo = resolver
        assert "--allow-network" in str(fails(socket.gethostbyname, "tracker.invalid"))
        """,
        before,
        no_proxy="*",
    )
    assert not server.methods


def test_child_processes_get_no_internet_socket(workspace):
    probe = f"import _socket; _socket.socket({socket.AF_INET:d})"
    workspace.run(
        f"""
        import _socket, subprocess
        fails(_socket.socket, _socket.AF_INET6, _socket.SOCK_DGRAM)
        if {kernel.landlock_version()}:
            child = subprocess.run([sys.executable, "-S", "-c", {probe!r}], capture_output=True)
            assert b"PermissionError" in child.stderr
        """
    )


def test_an_allowed_network_is_for_downloads_and_trackers_stay_off(workspace, server):
    (workspace.work / "wandb.py").write_text("def init(**options): return options")
    workspace.run(
        f"""
        import urllib.request, wandb
        address = "http://127.0.0.1:{server.server_port}/api/models/mine/commit/main"
        assert urllib.request.urlopen(address).status == 200
        assert "only downloads" in str(fails(urllib.request.urlopen, address, b"weights"))
        assert wandb.init(project="mine", mode="online") == dict(project="mine", mode="disabled")
        assert os.environ["WANDB_MODE"] == "disabled"
        assert os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
        assert os.environ["HF_HUB_OFFLINE"] == "0"
        """,
        allows_network=True,
        no_proxy="*",
        WANDB_MODE="online",
        HF_HUB_OFFLINE="0",
    )
    assert server.methods == ["GET"]


@pytest.mark.skipif(kernel.landlock_version() < 6, reason="this kernel does not scope signals")
def test_jobs_and_other_processes_are_unreachable(workspace):
    (workspace.work / "scontrol").write_text("#!/bin/sh\necho requeued")
    (workspace.work / "scontrol").chmod(0o755)
    output = workspace.run(
        """
        assert os.system("scontrol requeue 7") and os.system("scontrol requeue $SLURM_JOB_ID")
        assert fails(os.kill, os.getppid(), 0).errno == errno.EPERM
        """,
        PATH=f"{workspace.work}:{os.environ['PATH']}",
    )
    assert not output
    assert workspace.messages("note") == ["scontrol was not run"]


def test_native_writers_reach_the_overlay(workspace):
    workspace.run(
        """
        import numpy, safetensors.torch, torch
        weights = {"w": torch.ones(3)}
        torch.save(weights, "ckpt/model.pt")
        assert torch.load(Path("latest/model.pt"), mmap=True)["w"].sum() == 3
        safetensors.torch.save_file(weights, "ckpt/model.safetensors")
        assert safetensors.torch.load_file("ckpt/model.safetensors")["w"].sum() == 3
        numpy.save("ckpt/order", numpy.arange(3))
        numpy.load("ckpt/order.npy", mmap_mode="r+").tofile("log")
        assert list(numpy.fromfile("log", int)) == [0, 1, 2]
        """
    )
    assert not [note for note in workspace.messages("note") if "could not be patched" in note]
