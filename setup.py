"""A shim for tools that look for this file. The project is described in pyproject.toml."""

from setuptools import setup

setup()
