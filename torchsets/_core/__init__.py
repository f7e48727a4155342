"""Checks, arithmetic, ranking, chunks, devices and files: what every other layer builds on."""

__version__ = "0.1.0"
