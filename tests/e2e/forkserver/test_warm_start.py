"""A rank that was forked from the forkserver behaves as a new process."""

import signal

from harness import eventually

TWO = "--no-preflight --nproc 2"
DESCRIBES_ITSELF = """
    import atexit, faulthandler, gc, multiprocessing, random, threading
    import numpy.random, torch, torch.distributed as dist

    class Numbers(torch.utils.data.Dataset):
        __len__ = lambda self: 2
        __getitem__ = lambda self, index: (index, rank, __name__)

    def kernel(name):
        return [word for word in pathlib.Path("/proc/self", name).read_text().split("\\0") if word]

    unclosed = open(f"unclosed{rank}", "a")
    if __name__ == "__main__":
        unclosed.write("flushed at exit\\n")
        status = dict(line.split(":") for line in kernel("status")[0].splitlines())
        same = {
            "main": sorted(globals()), "file": __file__, "loader": type(__loader__).__name__,
            "argv": [sys.argv, sys.orig_argv, kernel("cmdline")], "path": sys.path, "flags": str(sys.flags),
            "modules": sorted(name for name in sys.modules if not name.startswith("_rankrun")),
            "finders": [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path],
            "depth": sys._getframe().f_back, "hash": hash("text"), "directory": os.getcwd(),
            "signals": [status[name] for name in ("SigBlk", "SigIgn", "SigCgt", "SigPnd", "Threads")],
            "leader": os.getsid(0) == os.getpid() == threading.main_thread().native_id,
            "descriptors": sorted(os.listdir("/proc/self/fd")),
            "variables": sorted(os.environ),
            "shown": sorted(each.split("=")[0] for each in kernel("environ")),
            "rank": [entry for entry in kernel("environ") if entry.startswith("RANK=")],
            "child": subprocess.check_output(["printenv", "RANK"], text=True),
            "streams": [[s.encoding, s.line_buffering, s.write_through] for s in (sys.stdout, sys.stderr)],
            "python": [gc.isenabled(), gc.get_threshold(), faulthandler.is_enabled()],
            "threads": torch.get_num_threads(), "parent": multiprocessing.parent_process(),
        }
        random_values = [random.random(), numpy.random.rand(), torch.rand(1).item(), torch.initial_seed()]
        random_values.append(numpy.random.get_bit_generator().spawn(1)[0].random_raw())
        random_values.append(multiprocessing.current_process().authkey.hex())
        method = sys.argv[1 + rank]
        loader = torch.utils.data.DataLoader(Numbers(), num_workers=1, multiprocessing_context=method)
        same["loaded"] = str(list(loader))
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        atexit.register(lambda: print(json.dumps([rank, os.environ["RANKRUN_START"], same, random_values])))
"""


def test_a_script_sees_no_difference_and_has_its_own_random_state(lab):
    lab.script(DESCRIBES_ITSELF)
    # The harness's own `sitecustomize` skips the last collection, which flushes a file that was left open.
    env = {"PYTHONHASHSEED": "7", "PYTHONPATH": "", "PYTHONFAULTHANDLER": "1", "LANG": "C"}
    warm = lab.run(f"{TWO} job.py fork spawn", env=env).printed
    cold = lab.run(f"{TWO} job.py fork spawn", env={**env, "RANKRUN_COLD_START": "1"}).printed
    for (_, start, description, _), (_, cold_start, expected, _) in zip(warm, cold, strict=True):
        assert (start, cold_start) == ("warm", "cold: --cold-start is set")
        for names in (expected["variables"], expected["shown"]):
            names.remove("RANKRUN_COLD_START")
        assert description == expected
    assert all(one != other for one, other in zip(warm[0][3], warm[1][3], strict=True))
    assert (lab.folder / "unclosed0").read_text() == "flushed at exit\n" * 2


def test_each_attempt_is_forked_anew_and_ends_in_its_own_way(lab):
    lab.write("trainer/__init__.py", "")
    lab.script(
        """
        import torch
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print(json.dumps([attempt, os.environ["RANKRUN_START"], __spec__.name, torch.initial_seed()]))
        ways = [lambda: sys.exit(3), lambda: os.kill(os.getpid(), signal.SIGTERM), lambda: 1 / 0]
        [*ways, lambda: os._exit(42)][attempt]()
        """,
        "trainer/__main__.py",
    )
    job = lab.run("--max-restarts 3 -m trainer", exits=42)
    assert [line[:3] for line in job.printed] == [[n, "warm", "trainer.__main__"] for n in range(4)]
    assert len({line[3] for line in job.printed}) == 4
    messages = {each["message"][:9]: each["message"] for each in job.report["findings"]}
    assert "3" in messages["attempt 0"]
    assert "SIGTERM" in messages["attempt 1"]
    assert "ZeroDivisionError" in messages["attempt 2"]
    assert "rankrun" not in messages["attempt 2"].replace(str(lab.folder), "")
    assert not lab.processes()


def test_ranks_outlive_the_forkserver_but_not_the_launcher(lab):
    lab.script("""
        import torch
        assert os.environ["RANKRUN_START"] == "warm"
        subprocess.Popen(["sh", "-c", "sleep 999 &"], start_new_session=True)
        signal.signal(signal.SIGUSR1, lambda *_: touch(f"heard{rank}"))
        idle()
    """)
    job = lab.start(f"{TWO} --max-restarts 1 job.py")
    lab.wait_until_idle(2)
    (forkserver,) = [p for p in lab.processes() if p.ppid() == job.process.pid and "job.py" in p.cmdline()]
    forkserver.kill()
    job.signal(signal.SIGUSR1)
    lab.wait_for("heard0", "heard1")
    job.signal(signal.SIGKILL)
    eventually(lambda: not lab.processes(), lab.processes)
