"""The lab's cluster: its shape, servers and faults."""

from __future__ import annotations

from typing import Any

from dnspath.scenario.fields import Section


class Cluster(Section):
    pods: int = 4


BUILT_IN_VARIANTS: dict[str, dict[str, Any]] = {"direct": {}, "masquerade": {}, "nodelocal": {}}
"""Each is a set of `lab:` keys, laid over the scenario's."""

DEFAULT_VARIANTS = tuple(BUILT_IN_VARIANTS)
