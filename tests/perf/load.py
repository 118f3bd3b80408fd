"""The generator and the capture, each beside its peer. A row yields (what, figure, target, whether it held)."""

import functools
import re
from statistics import mean, median

import numpy as np
from scapy.utils import RawPcapReader

from tests.perf.rig import NAME, program

ROUNDS = 5
SECONDS = 3


def in_turn(*measurements):
    """A row for each round. Taken in turn, so that a drift of the machine falls on all alike."""
    return [[measure() for measure in measurements] for _ in range(ROUNDS)]


def medians(*measurements):
    return [median(column) for column in zip(*in_turn(*measurements), strict=True)]


def flat_out(rig, *arguments, name=NAME):
    figures, _ = rig.run("--rate", "max", "--duration", SECONDS, "--no-capture", *arguments, name=name)
    assert figures["valid"], figures["problems"]
    assert not figures["failed"]
    return figures["rate"]["achieved"]


@functools.cache
def new_socket_rounds(rig):
    """Ours, glibc's and two C loops'. The close rival alternates with ours, since the machine's speed jumps."""
    glibc, bare = rig.compile("glibc_threads"), rig.compile("bare_loop")

    def ours():
        return flat_out(rig)

    def c_loop(kind="waves"):
        return float(rig.peer(bare, kind, rig.nameserver, SECONDS))

    def one_round():
        rates = [measure() for measure in (c_loop, ours, c_loop, ours, c_loop)]
        others = {"epoll": c_loop("epoll"), "glibc": float(rig.peer(glibc, NAME, SECONDS))}
        return {"ours": mean(rates[1::2]), "waves": mean(rates[::2]), **others}

    return [one_round() for _ in range(ROUNDS)]


def highest_rate(rig):
    return median(rates["ours"] for rates in new_socket_rounds(rig))


def ratio_row(what, pairs, least=0):
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = map(median, zip(*pairs, strict=True))
    figure = f"{median(ratios):.2f}x, from {ratios[0]:.2f} to {ratios[-1]:.2f} ({ours:,.0f} against {theirs:,.0f})"
    return what, figure, f">= {least}x" if least else "no target", median(ratios) >= least


def sockets(rig):
    for peer, name, least in (
        ("glibc", "glibc threads", 1.2),
        ("waves", "C, with the same calls", 0.75),
        ("epoll", "C, with epoll", 0),
    ):
        pairs = [(rates["ours"], rates[peer]) for rates in new_socket_rounds(rig)]
        yield ratio_row(f"new sockets: lookups/s against {name}", pairs, least)


def slower_paths(rig):
    """No target: users need to know what a lookup costs that cannot go in a wave."""
    glibc, search = rig.compile("glibc_threads"), "shop.svc.cluster.local svc.cluster.local cluster.local"
    pairs = in_turn(
        lambda: flat_out(rig, "--search", search, "--ndots", 5),
        lambda: float(rig.peer("env", f"LOCALDOMAIN={search}", "RES_OPTIONS=ndots:5", glibc, NAME, SECONDS)),
    )
    yield ratio_row("four search steps: lookups/s against glibc threads", pairs)
    for profile in ("musl", "go"):
        ours = functools.partial(flat_out, rig, "--profile", profile, name="{unique}.example.com")  # Go merges twins
        pairs = in_turn(ours, lambda: float(rig.peer(glibc, NAME, SECONDS)))
        yield ratio_row(f"{profile}: lookups/s against glibc threads", pairs)


def reuse(rig):
    (queries := rig.folder / "queries.txt").write_text(f"{NAME} A\n{NAME} AAAA\n")

    def dnsperf(outstanding):
        printed = rig.peer(program("dnsperf"), "-s", rig.nameserver, "-d", queries, "-l", SECONDS, "-q", outstanding)
        return float(re.search(r"Queries per second:\s+([\d.]+)", printed)[1])

    # dnsperf's default, and as many as dnspath keeps in flight; the better of the two counts.
    rounds = in_turn(lambda: 2 * flat_out(rig, "--reuse-sockets"), lambda: dnsperf(100), lambda: dnsperf(256))
    yield ratio_row("reused sockets: queries/s against dnsperf", [(ours, max(rest)) for ours, *rest in rounds], 1.1)


def offered(rig):
    for share in (0.1, 0.7):
        rate = round(share * highest_rate(rig))
        runs = [rig.run("--rate", rate, "--duration", SECONDS, "--no-capture")[0] for _ in range(ROUNDS)]
        error = median(abs(run["rate"]["achieved"] / rate - 1) for run in runs)
        figure = f"off by {error:.3%}; lag p99 {median(run['lag_ms']['p99'] for run in runs):.2f} ms"
        yield f"offered {rate:,}/s ({share:.0%} of the maximum)", figure, "within 1%", error <= 0.01


def wire_latencies_ms(path):
    """From a socket's first query to its second reply, by the kernel's timestamps."""
    started, latencies = {}, []
    with RawPcapReader(str(path)) as packets:
        udp = {1: 14, 101: 0, 113: 16, 276: 20}[packets.linktype] + 20
        for packet, metadata in packets:
            time_ms = metadata.sec % 100_000 * 1e3 + metadata.usec / (1e6 if packets.nano else 1e3)
            source, destination = packet[udp : udp + 2], packet[udp + 2 : udp + 4]
            if destination == b"\0\x35":
                started.setdefault(source, [time_ms, 0])
            elif started[destination][1]:
                latencies.append(time_ms - started.pop(destination)[0])
            else:
                started[destination][1] = 1
    return latencies


def latency(rig):
    gaps_ms = []
    for _ in range(ROUNDS):
        figures, run = rig.run("--rate", 2000, "--duration", SECONDS)
        wire_ms = wire_latencies_ms(run.path / "capture" / "client.pcap")
        assert len(wire_ms) == figures["lookups"]
        gaps_ms.append([figures["latency_ms"][f"p{level}"] - np.percentile(wire_ms, level) for level in (50, 99)])
    for name, gap_ms, most_ms in zip(("p50", "p99"), np.median(gaps_ms, axis=0), (0.1, 0.5), strict=True):
        yield (
            f"{name} at 2,000/s, less the capture's",
            f"{gap_ms:.3f} ms",
            f"within {most_ms} ms",
            abs(gap_ms) <= most_ms,
        )


def capture(rig):
    rate = round(0.7 * highest_rate(rig))
    runs = [rig.run("--rate", rate, "--duration", SECONDS)[0] for _ in range(ROUNDS)]
    drops = [run["capture"]["dropped_by_capture"] for run in runs]
    achieved = median(run["rate"]["achieved"] for run in runs)
    figure = f"{median(drops):,} drops (worst run {max(drops):,}) at {achieved:,.0f}/s achieved"
    yield (
        f"capture at {rate:,}/s, on the responder's core",
        figure,
        "no drops",
        not median(drops) and achieved >= 0.99 * rate,
    )


def memory(rig):
    def peak_mb(duration_s):
        _, run = rig.run("--rate", 10_000, "--duration", duration_s, "--no-capture")
        return run.manifest["workers"]["0"]["peak_rss_mb"]

    short_mb, long_mb = medians(lambda: peak_mb(1.5), lambda: peak_mb(15))
    figure = f"{long_mb / short_mb:.2f}x ({long_mb:.0f} against {short_mb:.0f} MB)"
    yield "a worker's memory, ten times as long", figure, "within 10%, < 250 MB", long_mb <= min(1.1 * short_mb, 250)
