"""Running out of memory."""

from rankrun.logs.signs.sign import sign

_SIZE = r"\d[\d.]{0,20} ?(?:[KMGT]i?B?|bytes|B)"

SIGNS = (
    sign(
        "neuron-oom",
        "logged",
        "hbm usage|hbm limit",
        r"(?i:peak HBM usage) (?:of )?\(?(?P<needs>\d[\d.]{0,20} ?\w{0,3})\)? exceeds (?:HBM limit of )?"
        rf"(?P<has>{_SIZE})?",
        r"Size of total input and output tensors exceeds HBM limit",
    ),
    sign(
        "neuron-oom",
        "logged",
        "failed to alloc|allocation failure|nrt_resource|tmpbuf",
        rf"Failed to allocate (?P<asked>{_SIZE}) (?:\(.{{0,80}}\) on ND|on DEVICE)",
        r"Failed to alloc(?:ate)? DEVICE memory",
        r"(?:nrt_\w{1,40}|model|[Nn]euron\w{0,9}).{0,60}status=4\b.{0,20}Allocation Failure",
        r"(?:ERROR|Error|[Ff]ail).{0,200}\bNRT_RESOURCE\b",
        r"TMPBUF pages requested exceeded",
    ),
    sign(
        "neuron-oom",
        "logged",
        "allocbuffer|neuron",
        r"RESOURCE_EXHAUSTED: (?:AllocBuffer|.{0,80}[Nn]euron)",
        r"(?i:neuron\w{0,9} (?:device |ran |is )?out of memory)",
    ),
    sign(
        "tpu-oom",
        "logged",
        "memory space|attempting to|hbm",
        rf"Ran out of memory in memory space (?P<space>\w{{1,9}})(?:\. Used (?P<needs>{_SIZE}) of "
        rf"(?P<has>{_SIZE}))?",
        rf"Attempting to (?:allocate|reserve) (?P<asked>{_SIZE})\.? .{{0,60}}That was not possible\."
        rf"(?: There are (?P<free>{_SIZE}) free)?",
    ),
    sign(
        "tpu-oom",
        "logged",
        "hbm",
        r"RESOURCE_EXHAUSTED.{0,300}(?:(?:exceeds?|Exceeded|out of memory).{0,60}(?i:hbm)|HbmOom"
        r"|would exceed memory)",
    ),
    sign(
        "gpu-oom",
        "logged",
        "out of memory",
        r"(?:CUDA|HIP|XPU) out of memory\. Tried to allocate (?P<asked>"
        r"(?:more than )?\d[\d.]{0,20} ?\w{1,5})"
        rf"(?:.{{0,40}}?(?P<has>(?<![\d.]){_SIZE})(?: total capacity;.{{0,60}}?| of which )(?P<free>"
        rf"(?<![\d.]){_SIZE}) (?:is )?free)?",
        r"(?:CUDA|HIP) (?:runtime )?error:? (?:\(2\) : )?out of memory",
        r"(?i:cuda) failure (?:2 )?'out of memory'",
    ),
    sign(
        "xla-oom",
        "logged",
        "resource_exhausted|resource exhausted|resourceexhausted",
        r"(?:RESOURCE_EXHAUSTED|Resource exhausted): .{0,120}?(?:Out of memory|[Ff]ailed to allocate)"
        rf"(?:.{{0,40}}?(?P<asked>(?<![\d.]){_SIZE}))?",
        r"OOM when allocating tensor",
    ),
    sign(
        "gpu-oom",
        "hint",
        "out of memory|out_of_memory|alloc_failed|outofmemoryerror|failed to cuda",
        r"(?<!['\"])(?:CUDA|HIP) out of memory",
        r"CUDA_ERROR_OUT_OF_MEMORY",
        r"CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED",
        r"\btorch\.(?:cuda\.)?OutOfMemoryError: ",
        r"Allocator \(GPU_\w{1,20}\) ran out of memory",
        r"Failed to CUDA c?m?alloc",
    ),
    sign(
        "host-oom",
        "fatal",
        "oom|out of memory|out_of_memory|memory limit|low on memory",
        r"(?:slurmstepd-(?P<node>[\w.-]{1,80}): error: )?"
        r"Detected [1-9]\d{0,5} oom[-_]kill events?",
        r"error: (?P<host>[\w.-]{1,80}): tasks? (?P<tasks>[\d,-]{1,200}): Out Of Memory",
        r"[Oo]ut of memory: Kill(?:ed)? process \d",
        r"(?:[Rr]eason\W{1,12}|\d/\d {1,12})OOMKilled",
        r"[Ee]xceeded (?:job|step) memory limit",
        r"killed due to the node running low on memory",
    ),
    sign(
        "host-oom",
        "hint",
        "allocate memory|memoryerror|bad_alloc",
        r"DefaultCPUAllocator: can't allocate memory",
        r"\[Errno 12\] Cannot allocate memory",
        r"^(?:numpy[\w.]{0,40}_Array)?MemoryError\b",
        r"std::bad_alloc",
    ),
)
