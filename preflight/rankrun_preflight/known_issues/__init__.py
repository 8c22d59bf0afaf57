"""The known-issues check: versions, settings and compiler flags that are known not to work together."""
