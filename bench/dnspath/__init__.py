"""Load-test a Kubernetes pod's DNS path. The public names are `load`, `DnsUser` and `DnspathError`."""

from __future__ import annotations

from dnspath.errors import DnspathError

__version__ = "0.1.0"
__all__ = ["DnspathError", "__version__"]
