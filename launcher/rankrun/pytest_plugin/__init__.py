"""The pytest plug-in, which runs a test marked `ranks(N)` on N ranks."""
