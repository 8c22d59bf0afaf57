"""The benchmark: a verified matmul on every device, and all-reduces within and between hosts.

`measurements` has the types. `procedure` decides what to measure and which results are outliers, with the
help of `pairs`. `report` turns that into findings, a table and JSON. Hardware is only ever compared with
its like in the same run, never with a data sheet.
"""

from rankrun_preflight.benchmark.measurements import AllReduce, Device, Host, Matmul, Results
from rankrun_preflight.benchmark.procedure import Cluster, measure
from rankrun_preflight.benchmark.report import NAME, check_benchmark

__all__ = [
    "NAME",
    "AllReduce",
    "Cluster",
    "Device",
    "Host",
    "Matmul",
    "Results",
    "check_benchmark",
    "measure",
]
