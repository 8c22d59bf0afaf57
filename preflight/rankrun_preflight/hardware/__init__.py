"""Reads a host's accelerators and limits without opening any device."""
