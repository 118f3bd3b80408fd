"""Reading from the status of a Job and its pods why they will not get where they should."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dnspath.kube.kubectl import Object

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "RegistryUnavailable")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "StartError")
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")  # the cluster autoscaler's event, and Karpenter's
# A quota's use is counted late and under contention, so the Job's next try often succeeds.
_PASSING_REFUSAL = re.compile(r"exceeded quota|status unknown|been modified|failed calling webhook|serviceaccount")
_MENDS = {
    "must specify limits.cpu": "give --limit-cpu",
    "less than or equal to cpu limit": "give --limit-cpu",  # a LimitRange's default is below the request
    "exceeded quota": "lower --cpu, --memory or --workers",
}


class Trouble(NamedTuple):
    message: str
    log_of: str | None = None  # the container whose last words would say more


def container_state(pod: Object, name: str) -> Object:
    """One of {"waiting": ...}, {"running": ...} and {"terminated": ...}, or nothing yet."""
    return next((status.get("state", {}) for status in _statuses(pod) if status["name"] == name), {})


def pod_trouble(pod: Object, *, node_is_coming: bool = False) -> Trouble | None:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for condition in status.get("conditions", []):
        reason, message = condition.get("reason"), condition.get("message", "").split(" preemption:")[0].rstrip(".")
        if reason == "Unschedulable" and not node_is_coming:
            return Trouble(
                f"pod {name} cannot be scheduled: {message}; check --node, --node-selector, --tolerate, --cpu "
                "and --memory"
            )
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True":
            return Trouble(f"pod {name} was removed from its node ({reason}): {message}")
    if is_leaving(pod):  # how its containers end then is an effect, often of another pod's failure
        return None
    if status.get("reason"):  # kubelet's own refusal: Evicted, OutOfcpu, NodeAffinity, DeadlineExceeded
        return Trouble(f"pod {name} was ended by its node ({status['reason']}): {status.get('message', '')}")
    return next(filter(None, (_container_trouble(pod, each) for each in _statuses(pod))), None)


def job_trouble(job: Object, events: Iterable[Object] = (), *, is_new: bool = False) -> Trouble | None:
    name = job["metadata"]["name"]
    for condition in job.get("status", {}).get("conditions", []):
        if condition["type"] in ("Failed", "FailureTarget") and condition["status"] == "True":
            if condition.get("reason") == "BackoffLimitExceeded":  # and no pod is left to say why
                return Trouble(f"a pod of Job {name} was deleted, or went with its node")
            return Trouble(f"Job {name} failed: {condition.get('message') or condition.get('reason')}")
    for event in events:
        if event.get("reason") == "FailedCreate" and event["involvedObject"].get("uid") == job["metadata"]["uid"]:
            refusal = event.get("message", "").removeprefix("Error creating: ")
            if level := re.search(r'violates PodSecurity "(\w+).*hostNetwork=true', refusal):
                return Trouble(
                    f"namespace {job['metadata']['namespace']} enforces the Pod Security level {level[1]}, which "
                    "forbids hostNetwork pods; name one that allows them with --privileged-namespace"
                )
            if not (is_new and _PASSING_REFUSAL.search(refusal)):
                mend = next((f"; {mend}" for words, mend in _MENDS.items() if words in refusal), "")
                return Trouble(f"the cluster refused the pods of Job {name}: {refusal}{mend}")
    return None


def room_is_being_made(pod: Object, events: Iterable[Object]) -> bool:
    """By an autoscaler, or by the scheduler's removing placeholder pods."""
    return "nominatedNodeName" in pod["status"] or any(event.get("reason") in _NODE_IS_COMING for event in events)


def is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_unscheduled(pod: Object) -> bool:
    return any(each.get("reason") == "Unschedulable" for each in pod.get("status", {}).get("conditions", []))


def _statuses(pod: Object) -> Iterator[Object]:
    for kind in ("initContainerStatuses", "containerStatuses"):
        yield from pod.get("status", {}).get(kind, [])


def _container_trouble(pod: Object, status: Object) -> Trouble | None:
    name, spec = pod["metadata"]["name"], pod["spec"]
    container: Object = next(
        (c for c in spec.get("initContainers", []) + spec["containers"] if c["name"] == status["name"]), {}
    )
    state = status.get("state", {})
    detail = state.get("waiting") or state.get("terminated") or {}
    reason, message = detail.get("reason"), detail.get("message", "").strip()
    if reason in _PULL_FAILURES:
        return Trouble(
            f"node {spec.get('nodeName')} cannot pull the image {container.get('image')} ({reason}: {message}); "
            "push it where the nodes can reach it, and for a private registry give --pull-secret"
        )
    if reason in _START_FAILURES:
        return Trouble(f"pod {name} cannot start: {message}; build the image from dnspath's Dockerfile")
    if reason == "OOMKilled":
        limit = container.get("resources", {}).get("limits", {}).get("memory", "what its node had")
        return Trouble(f"pod {name} ran out of memory and was killed (OOMKilled) at its limit, {limit}; raise --memory")
    if detail.get("exitCode"):
        return Trouble(f"pod {name} failed with exit code {detail['exitCode']}", status["name"])
    return None
