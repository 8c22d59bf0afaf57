"""The release of rankrun. It has a module of its own so that the lowest layers can import it."""

__version__ = "0.2.0"
