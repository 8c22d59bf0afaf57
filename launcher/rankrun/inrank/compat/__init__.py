"""Adapters for each framework. Only these modules use a framework's private APIs."""
