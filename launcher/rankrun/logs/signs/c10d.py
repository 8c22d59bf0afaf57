"""Gloo and torch's store."""

from rankrun.logs.signs.sign import sign

SIGNS = (
    sign(
        "gloo-absent",
        "fatal",
        "monitoredbarrier",
        r"Ranks? (?P<ranks>\d[\d, ]{0,900}) failed to pass monitoredBarrier",
    ),
    sign(
        "gloo-timeout",
        "logged",
        "timed out waiting",
        r"Timed out waiting (?P<ms>\d{1,12})ms for (?:recv|send) operation",
    ),
    sign(
        "gloo-connect",
        "logged",
        "gloo",
        r"Gloo (?:connectFullMesh|context initialization) failed",
        r"gloo/.{0,80}\] (?:connect |Connect timeout|timed out connecting)",
        r"gloo/.{0,120}Unable to find (?:address|interface) for",
    ),
    sign(
        "port-in-use",
        "hint",
        "already in use",
        r"(?:server socket has failed to listen|^RuntimeError).{0,300}(?i:address already in use)",
    ),
    sign(
        "store-timeout",
        "logged",
        "timed out|timeout",
        r"Timed out after \d{1,9} seconds waiting for clients\. (?P<came>\d{1,7})/"
        r"(?P<of>\d{1,7}) clients joined",
        r"Timed out initializing process group in store based barrier(?: on rank:? (?P<rank>\d{1,6}))?"
        r"(?:.{0,200}world_size=(?P<size>\d{1,7}), (?:worker_count|num_workers_joined)=(?P<count>\d{1,7}))?",
        r"(?:\[(?P<member>\d{1,6})\] is setting up NCCL communicator and )?retrieving ncclUniqueId from \["
        r"(?P<owner>\d{1,6})\].{0,300}(?:Socket Timeout|wait timeout)",
        r"wait timeout after \d{1,12}ms, keys",
        r"(?:Error: |what\(\): {1,3})(?:Socket Timeout|connect\(\) timed out)",
        r"RendezvousTimeoutError(?::|$)",
    ),
    sign(
        "store-timeout",
        "logged",
        "client socket",
        r"[Tt]he client socket has timed out after \w{1,14} while trying to connect to \("
        r"(?P<address>[^)]{1,300})\)",
    ),
    sign(
        "store-timeout",
        "hint",
        "client socket",
        r"client socket has failed to connect to any network address of \((?P<address>[^)]{1,300})\)",
    ),
    # What is left to those whose peer has gone
    sign(
        "peer-lost",
        "logged",
        "peer|gloo|remote|communicator|monitoredbarrier|c10d store|rendezvousclosed",
        r"Connection closed by peer \[",
        r"(?i:gloo).{0,200}(?:Read error|Connection (?:closed|reset)|Broken pipe|Socket "
        r"(?:unexpectedly )?closed|writev?)\b",
        r"remote process exit(?:ed|ing)",
        r"ncclRemoteError",
        r"NCCL communicator was aborted",
        r"successfully reached monitoredBarrier",
        r"connection to the C10d store has failed",
        r"Rendezvous(?:Closed|Connection)Error(?::|$)",
    ),
    sign(
        "peer-lost",
        "hint",
        "connection|broken pipe|failed to recv|dump signal|socket closed",
        r"(?:TCPStore|c10d|Dist\w{1,9}Error|ncclUniqueId|NCCL WARN|CoordinationService).{0,400}?"
        r"(?P<from>[Cc]onnection (?:was likely )?(?:closed|reset)|Broken pipe|[Ff]ailed to recv"
        r"|Socket closed)",
        r"Observed flight recorder dump signal",
    ),
)
