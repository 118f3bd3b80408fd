"""One worker's load in the test's own process, without Locust."""

import select
import time
from types import SimpleNamespace

from dnspath.engine.loop import SocketLoop
from dnspath.engine.pacer import Pacer
from dnspath.engine.tally import Tally
from dnspath.engine.target import find_target
from dnspath.scenario.model import RunSpec
from tests.support.runs import RESOLV_CONF


def pace(names, resolv_conf=RESOLV_CONF, pod=None, users=1, prepare=lambda pacer: None, **load):
    """The lookups in the order in which they were due, each with its `trace` if it has one."""
    spec = RunSpec(scenario="test", variant="test", names=names, pod=pod or {}, load={"duration": 0.5, **load})
    loop, tally = SocketLoop(reuse_sockets=spec.load.reuse_sockets), Tally(0, spec.load.warmup_s)
    pacer = Pacer(spec, find_target(spec, resolv_conf, ()), loop, tally, 0, 1)
    for _ in range(users):
        pacer.starter.join(shares_schedule=True)
    prepare(pacer)
    start_s = time.monotonic()
    tally.begin(start_s, 0)
    pacer.begin(start_s)
    while not pacer.done:
        select.select([loop.sockets.epoll], [], [], 1)
        pacer.turn()
    pacer.shut()
    batch, queries = tally.take()
    lookups = [
        SimpleNamespace(**batch.kinds[kind]._asdict(), due_us=start - lag, latency_us=latency, user=user, trace=[])
        for start, latency, lag, user, kind in batch.rows.tolist()
    ]
    for query in queries:
        lookups[query["lookup"]].trace.append(query)
    return SimpleNamespace(lookups=sorted(lookups, key=lambda lookup: lookup.due_us), loop=loop, tally=tally)
