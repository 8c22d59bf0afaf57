"""The symmetry check: whether every host will run the same job.

Most topics have a `read_*` function, which runs on each node and returns named values as text, and a
`compare_*` function, which gets the values of all nodes and returns findings.
"""

from typing import TYPE_CHECKING

from rankrun_preflight.exports import lazy_exports

if TYPE_CHECKING:
    from rankrun_preflight.symmetry.compare import (
        HostFacts,
        check_symmetry,
        describe_absent,
        differing_settings,
        duplicate_node_ranks,
        missing_hosts,
        surplus_host,
    )
    from rankrun_preflight.symmetry.directories import (
        TOKEN,
        DirectoryFacts,
        Markers,
        check_shared,
        check_writable,
        choose_peers,
        describe_free_space,
        match_directories,
    )
    from rankrun_preflight.symmetry.environment import (
        compare_compiler_flags,
        compare_variables,
        overwritten,
        read_compiler_flags,
        read_variables,
    )
    from rankrun_preflight.symmetry.files import compare_files, read_files
    from rankrun_preflight.symmetry.grouping import Entries, condense, disagreement, group_nodes
    from rankrun_preflight.symmetry.machine import (
        compare_clocks,
        compare_machines,
        describe_limits,
        read_devices,
        read_infiniband,
    )
    from rankrun_preflight.symmetry.modules import (
        compare_imports,
        compare_indirect_packages,
        compare_libraries,
        read_indirect_packages,
        read_libraries,
    )
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "compare": (
                "HostFacts",
                "check_symmetry",
                "describe_absent",
                "differing_settings",
                "duplicate_node_ranks",
                "missing_hosts",
                "surplus_host",
            ),
            "directories": (
                "TOKEN",
                "DirectoryFacts",
                "Markers",
                "describe_free_space",
                "check_shared",
                "check_writable",
                "match_directories",
                "choose_peers",
            ),
            "environment": (
                "compare_compiler_flags",
                "compare_variables",
                "overwritten",
                "read_compiler_flags",
                "read_variables",
            ),
            "files": ("compare_files", "read_files"),
            "grouping": ("Entries", "condense", "disagreement", "group_nodes"),
            "machine": (
                "compare_clocks",
                "compare_machines",
                "describe_limits",
                "read_devices",
                "read_infiniband",
            ),
            "modules": (
                "compare_indirect_packages",
                "compare_imports",
                "compare_libraries",
                "read_indirect_packages",
                "read_libraries",
            ),
        },
    )

__all__ = [
    "TOKEN",
    "DirectoryFacts",
    "Entries",
    "HostFacts",
    "Markers",
    "check_shared",
    "check_symmetry",
    "check_writable",
    "choose_peers",
    "compare_clocks",
    "compare_compiler_flags",
    "compare_files",
    "compare_imports",
    "compare_indirect_packages",
    "compare_libraries",
    "compare_machines",
    "compare_variables",
    "condense",
    "describe_absent",
    "describe_free_space",
    "describe_limits",
    "differing_settings",
    "disagreement",
    "duplicate_node_ranks",
    "group_nodes",
    "match_directories",
    "missing_hosts",
    "overwritten",
    "read_compiler_flags",
    "read_devices",
    "read_files",
    "read_indirect_packages",
    "read_infiniband",
    "read_libraries",
    "read_variables",
    "surplus_host",
]
