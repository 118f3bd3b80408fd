"""Reading a node's network from a pod that shares it. Nothing here changes anything."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Collection, Iterable, Iterator

from pyroute2 import IPRoute, NetlinkError

from dnspath.kube.inpod.probe import fetch

_MOST_RULES = 200
_COMMENT = re.compile(r'( -m comment --comment| comment) ("(?:[^"\\]|\\.)*"|\S+)')
_POD_CHAIN = re.compile(r"CNI-[0-9a-f]{20,}")
_ORIGINAL_DIRECTION = re.compile(r" src=(\S+) dst=\S+ sport=\d+ dport=(\d+) ")


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def count_dns_flows(clients: Collection[str]) -> int | None:
    """Their conntrack entries. Listing them also makes the kernel drop expired ones, which it still counts."""
    families = {"ipv6" if ":" in client else "ipv4" for client in clients}
    tables = [_output("conntrack", "--dump", f"--family={family}") for family in families]
    if None in tables:
        return None
    flows = (_ORIGINAL_DIRECTION.search(line) for table in tables for line in (table or "").splitlines())
    return sum(1 for flow in flows if flow and flow[1] in clients and flow[2] == "53")


def proxy_mode() -> str | None:
    answer = (fetch("http://127.0.0.1:10249/proxyMode") or "").strip()
    return answer if re.fullmatch(r"\w{1,20}", answer) else None


def masquerade_rules() -> list[str] | None:
    """The source NAT rules, from each of the three places where a node can keep them."""
    # The legacy tools load no module when they are given no table.
    tools = {f"{family}tables-{kind}-save": family for kind in ("nft", "legacy") for family in ("ip", "ip6")}
    saved = [(family, text) for tool, family in tools.items() if (text := _output(tool)) is not None]
    ruleset = _output("nft", "--stateless", "--terse", "list", "ruleset")
    if ruleset is None and not any(text for _, text in saved):
        return None
    rules = [f"{family} nat {rule}" for family, text in saved for rule in rules_in_iptables(text.splitlines())]
    return list(dict.fromkeys([*rules, *rules_in_nftables((ruleset or "").splitlines())]))[:_MOST_RULES]


def rules_in_iptables(lines: Iterable[str]) -> Iterator[str]:
    """Whole chains, since the exceptions are the RETURN rules before the one that masquerades."""
    rules = [_COMMENT.sub("", line).split(" ", 2)[1:] for line in lines if line.startswith("-A ")]
    chains = {chain for chain, *rule in rules if re.search(r"(^| )-j (MASQUERADE|SNAT)\b", "".join(rule))}
    # The bridge plugin gives each pod a chain of its own, which would make every run's rules differ.
    return (f"{_POD_CHAIN.sub('CNI-*', chain)}: {''.join(rule)}" for chain, *rule in rules if chain in chains)


def rules_in_nftables(lines: Iterable[str]) -> Iterator[str]:
    table, chain, rules = "", "", list[str]()
    for line in map(str.strip, lines):
        if line.startswith("table "):
            table = " ".join(line.split()[1:3])
        elif line.startswith("chain "):
            chain, rules = line.split()[1], []
        elif line == "}":
            translates = any(re.search(r"(^| )(masquerade|snat)( |$)", rule) for rule in rules)
            if chain and translates and table not in ("ip nat", "ip6 nat"):  # those two are iptables' own
                yield from (f"{table} {chain}: {rule}" for rule in rules if not rule.startswith("type "))
            chain = ""
        else:
            rules.append(_COMMENT.sub("", line))


def pod_link(index_in_pod: int, index_on_node: int) -> str | None:
    """The node's end of a pod's eth0, if the two are a pair. With ipvlan or a sandboxed runtime they are not."""
    try:
        with IPRoute() as netlink:
            link = netlink.get_links(index_on_node)[0]
    except (NetlinkError, IndexError):
        return None
    is_pair = link.get(("linkinfo", "kind")) in ("veth", "netkit") and link.get("link") == index_in_pod
    return str(link.get("ifname")) if is_pair else None
