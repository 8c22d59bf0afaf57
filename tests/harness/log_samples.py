"""Logs in the tools' own formats, written for these tests."""

TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
CLOSED = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer "
    "[10.0.0.2]:8601. This is typically caused by a remote worker crashing."
)
GLOO_TIMEOUT = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] "
    "Timed out waiting 1800000ms for recv operation to complete"
)
CUDA_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 2 has a total capacity of "
    "79.15 GiB of which 1.19 GiB is free. If reserved but unallocated memory is large try setting a variable."
)
JAX_FATAL = (
    "F0701 08:31:55.051736    3940 client.h:80] Terminating process because the JAX distributed service "
    "detected fatal errors. This most likely indicates that another task died. absl::Status: "
)


def prefixed(prefix, text):
    return "".join(prefix + line + "\n" for line in text.splitlines())


def traceback(last, rank=None, line=41, function="<module>"):
    text = (
        "Traceback (most recent call last):\n"
        f'  File "/job/train.py", line {line}, in {function}\n'
        "    loss = step(batch)\n"
        "           ^^^^^^^^^^^\n"
        f'  File "{TORCH}/nn/modules/module.py", line 1553, in _call_impl\n'
        "    return forward_call(*args, **kwargs)\n"
        f"{last}\n"
    )
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def lost_peer(*ranks, last=CLOSED):
    return "".join(traceback(last, rank, line=50) for rank in ranks)


def steps(first=1, count=5, prefix=""):
    return "".join(f"{prefix}step {step} loss 2.{step}\n" for step in range(first, first + count))


def nccl_line(rank, text):
    return f"[rank{rank}]:[E626 06:24:44.903881913 ProcessGroupNCCL.cpp:616] {text}\n"


def watchdog(*ranks, seq=808, op="ALLREDUCE", numel=1024, group=0):
    return "".join(
        nccl_line(
            rank,
            f"[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
            f"OpType={op}, NumelIn={numel}, NumelOut={numel}, Timeout(ms)=600000) "
            "ran for 600020 milliseconds before timing out.",
        )
        + nccl_line(
            rank,
            f"[PG ID {group} PG GUID {group} Rank {rank}]  failure detected by watchdog at work sequence id: "
            f"{seq} PG status: last enqueued work: {seq + 2}, last completed work: {seq - 1}",
        )
        for rank in ranks
    )


def dump_signal(*ranks, enqueued, completed):
    return "".join(
        nccl_line(
            rank,
            f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout "
            "from  rank 1 and we will try our best to dump the debug info. "
            f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is most likely",
        )
        for rank in ranks
    )


def torchrun_end(rank, code, local=None, host="gpu-01", stopped=0):
    local = rank if local is None else local
    lead = "1225 08:31:53.706000 3918 torch/distributed/elastic/multiprocessing/api.py:1028]"
    return (
        "".join(f"W{lead} Sending process {500 + n} closing signal SIGTERM\n" for n in range(stopped))
        + f"E{lead} failed (exitcode: {code}) local_rank: {local} (pid: 4013) of binary: /usr/bin/python\n"
        "Traceback (most recent call last):\n"
        '  File "/opt/venv/bin/torchrun", line 8, in <module>\n'
        "    sys.exit(main())\n"
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
        f"{'=' * 60}\ntrain.py FAILED\n{'-' * 60}\nRoot Cause (first observed failure):\n[0]:\n"
        f"  time      : 2025-03-01_08:31:53\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: {local})\n  exitcode  : {code} (pid: 4013)\n"
        f"  error_file: <N/A>\n  traceback : To enable traceback see: the manual\n{'=' * 60}\n"
    )


def barrier(name, came, size, first, late, task="{}"):
    return (
        f"DEADLINE_EXCEEDED: Barrier timed out. Id: {name}. This usually happens because a task triggered "
        f"the barrier too early or too slowly.\n# of tasks that reached the barrier: {came}/{size}.\n"
        f"The first task at the barrier: {task.format(first)}. Some timed out task names:\n"
        + "".join(task.format(rank) + "\n" for rank in late)
        + " [type.googleapis.com/tensorflow.CoordinationServiceError='']\n"
    )
