"""The options that several commands take. Values stay text here, so that the scenario's own checks word the errors."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Scenario = Annotated[str | None, Argument(metavar="[SCENARIO]", help="A YAML file, or a bundled scenario's name.")]
Variants = Annotated[list[str] | None, Option("--variant", metavar="V", help="Run this variant. May be repeated.")]
Rate = Annotated[str | None, Option(metavar="R|max", help="Lookups a second, over all workers.")]
Duration = Annotated[str | None, Option(metavar="S", help="How long to measure, such as 30 or 2m.")]
Warmup = Annotated[str | None, Option(metavar="S", help="Load before that, recorded and left out.")]
Drain = Annotated[str | None, Option(metavar="S", help="How long lookups in flight at the end may take (60s).")]
Slow = Annotated[str | None, Option(metavar="S", help="The latency above which a lookup is slow (100ms).")]
Arrivals = Annotated[str | None, Option(metavar="KIND", help="poisson, even, bursts or ramp.")]
Repeat = Annotated[str | None, Option(metavar="N", help="Runs of each, interleaved.")]
Seed = Annotated[str | None, Option(metavar="N", help="The schedule's seed.")]
Workers = Annotated[str | None, Option(metavar="N", help="Locust worker processes.")]
Users = Annotated[str | None, Option(metavar="N", help="Simulated applications, which divide the rate.")]
ReuseSockets = Annotated[bool, Option("--reuse-sockets", help="Keep sockets open, as dnsperf does and no pod would.")]
NoCapture = Annotated[bool, Option("--no-capture", help="Capture no packets.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="Where runs go (a new folder under results/).")]
Label = Annotated[str, Option(metavar="L", help="The run's variant name.")]

Name = Annotated[list[str] | None, Option("--name", metavar="N", help="A name to look up. May be repeated.")]
Names = Annotated[Path | None, Option(metavar="F", help="A name list, a dnsperf file or a query log.")]
Type = Annotated[str | None, Option("--type", metavar="T", help="For --name: A, AAAA or both (both).")]
Expect = Annotated[str | None, Option(metavar="E", help="For --name: answer, nxdomain, nodata, any, or addresses.")]
Profile = Annotated[str | None, Option(metavar="P", help="glibc (default), musl, musl-1.2.3, go or system.")]
Ndots = Annotated[str | None, Option(metavar="N", help="Replaces resolv.conf's ndots.")]
Search = Annotated[list[str] | None, Option(metavar="D", help="Replaces its search list. May be repeated.")]
Options = Annotated[
    list[str] | None, Option("--option", "--options", metavar="O", help="Adds an option, such as timeout:1.")
]

ResolvConf = Annotated[Path | None, Option(metavar="F", help="The resolv.conf to follow (in a pod: its own).")]
Nameserver = Annotated[list[str] | None, Option(metavar="IP", help="The server to ask. May be repeated.")]
AllowPublic = Annotated[bool, Option("--allow-public", help="Allow a globally routable nameserver.")]
NoStopOnConntrack = Annotated[bool, Option("--no-stop-on-conntrack", help="Go on when the table passes 80%.")]
NoStopOnFailures = Annotated[bool, Option("--no-stop-on-failures", help="Go on when most lookups fail for 10 s.")]
