"""Which cluster kubectl points at, and whether the user may do there all that a run needs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from dnspath.kube.kubectl import Forbidden, Kubectl, KubectlError, Object, patiently

Right = tuple[str, str]  # a verb, and a resource as in `kubectl auth can-i`

JOB_RIGHTS: tuple[Right, ...] = (
    *((verb, "jobs.batch") for verb in ("create", "list", "delete")),
    ("list", "pods"),
    ("get", "pods"),
    ("get", "pods/log"),
    ("create", "pods/exec"),
)


@dataclass(frozen=True)
class Connection:
    kubectl: Kubectl
    server: str
    version: str

    def __str__(self) -> str:
        return f"{self.kubectl.context or 'this cluster'} ({self.server}), namespace {self.kubectl.namespace}"


def connect(asked: Kubectl) -> Connection:
    """Pins the context, so that `kubectl config use-context` in another terminal cannot move a run elsewhere."""
    try:
        config = json.loads(asked.run("config", "view", "--minify", "--output=json"))
        entry, server = config["contexts"][0], config["clusters"][0]["cluster"]["server"]
        pinned = Kubectl(entry["name"], asked.namespace or entry["context"].get("namespace") or "default")
    except KubectlError as error:
        if "current-context must exist" not in str(error):
            raise
        pinned, server = _from_service_account(asked), "the API server of this pod's cluster"
    return Connection(pinned, server, json.loads(pinned.run("get", "--raw=/version"))["gitVersion"])


def _from_service_account(asked: Kubectl) -> Kubectl:
    """With no kubeconfig, kubectl in a pod uses the pod's own account."""
    try:
        with open("/var/run/secrets/kubernetes.io/serviceaccount/namespace") as file:
            return Kubectl(None, asked.namespace or file.read().strip())
    except OSError:
        raise KubectlError("kubectl has no current context; set KUBECONFIG, or give --context") from None


def rights_to_make(*resources: str) -> list[Right]:
    return [(verb, resource) for resource in resources for verb in ("create", "delete")]


def require(kubectl: Kubectl, rights: Sequence[Right]) -> None:
    """Asked before anything is made: one who may create but not collect or delete would be left with a mess."""
    reviews = patiently(lambda: kubectl.create([_review(kubectl, right) for right in rights]))
    if lacking := [
        " ".join(right) for right, done in zip(rights, reviews, strict=True) if not done["status"]["allowed"]
    ]:
        raise Forbidden(
            f"in namespace {kubectl.namespace} you are forbidden to {', '.join(lacking)}; ask for those rights, "
            "choose another namespace, or give the output of `dnspath kube render` to someone who has them"
        )


def _review(kubectl: Kubectl, right: Right) -> Object:
    verb, resource = right
    resource, _, subresource = resource.partition("/")
    resource, _, group = resource.partition(".")
    wanted = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    return {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": {"namespace": kubectl.namespace, **wanted}},
    }
