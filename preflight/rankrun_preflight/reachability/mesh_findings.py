"""Names of `reachability.mesh`."""

from rankrun_preflight.reachability.mesh import Fault as Fault
from rankrun_preflight.reachability.mesh import Site as Site
from rankrun_preflight.reachability.mesh import loopback_faults as loopback_faults
from rankrun_preflight.reachability.mesh import network_faults as network_faults
from rankrun_preflight.reachability.mesh import slow_links as slow_links
