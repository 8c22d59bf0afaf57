"""Will every host run the same job?"""

# The codes that `--skip` may silence.
SKIPPABLE = (
    "script-differs",
    "arguments-differ",
    "version-differs",
    "hash-seed-differs",
    "module-differs",
    "file-differs",
    "package-differs",
    "compiler-flag-differs",
    "variable-differs",
    "driver-differs",
    "devices-differ",
    "infiniband-differs",
    "limits-differ",
    "clock-differs",
    "folder-not-shared",
    "folder-unwritable",
    "folder-full",
)
