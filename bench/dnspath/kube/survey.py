"""A first, harmless pod: does the image start, is it this release, and what resolv.conf does kubelet give?"""

from __future__ import annotations

import json

from dnspath import __version__
from dnspath.errors import HarnessError
from dnspath.kube.jobs import JobMaker, program
from dnspath.kube.live import LiveRun
from dnspath.kube.pod_dns import own_dns
from dnspath.scenario.pod import Pod


def survey(live: LiveRun, maker: JobMaker, pod: Pod) -> str:
    """The resolv.conf of a pod with these DNS settings."""
    spec = maker.pod(maker.container("survey", program("probe", "survey"))) | maker.placement() | own_dns(pod)
    job = live.create_job(maker.job("survey", spec, lasts_s=60))
    live.wait([job], lambda job: job.all_in("survey", "terminated"), maker.settings.start_timeout_s)
    said = job.kubectl.run_patiently("logs", job.pod_name, "--container=survey")
    try:
        answer = json.loads(said.splitlines()[-1])
        version, resolv_conf = answer["version"], answer["resolv_conf"]
    except (ValueError, LookupError, TypeError):
        version = resolv_conf = None
    if version != __version__:
        holds = f"dnspath {version}" if version else "no dnspath"
        raise HarnessError(f"the image {maker.settings.image} holds {holds}, and this is {__version__}; build it again")
    return str(resolv_conf)
