"""A real one-node Kubernetes in namespaces of its own, with no route out and no registry."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster import images
from tests.cluster.prepare import KUBERNETES, ROOT

SERVICE_IP = "10.96.0.10"


class Cluster:
    def __init__(self, state):
        self.state = state
        self.environ = {
            "PATH": f"{KUBERNETES / 'bin'}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(state),
            "KUBECONFIG": str(state / "kubeconfig"),
            "CONTAINERS_CONF": str(state / "buildah.toml"),
            "LANG": "C.UTF-8",
        }
        self.pid = None  # of a process in the cluster's namespaces

    @property
    def enter_network(self):
        """The API can be reached only from inside. Put this before a command."""
        return ["nsenter", f"--target={self.pid}", "--net"]

    def _run(self, command, input=None):
        done = subprocess.run(list(map(str, command)), input=input, env=self.environ, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        return done.stdout

    def on_node(self, *command, input=None):
        processes = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        return self._run([*self.enter_network, "--mount", processes, *command], input)

    def kubectl(self, *arguments, input=None):
        return self._run([*self.enter_network, "kubectl", *arguments], input)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def wait_until(self, condition, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert time.monotonic() < deadline, f"the condition did not come true in time\n{self._last_words()}"
            time.sleep(0.5)
        return value

    def _last_words(self):
        return "\n".join(f"== {log.name}\n{log.read_text()[-800:]}" for log in (self.state / "logs").iterdir())


@contextlib.contextmanager
def running_cluster():
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="dnspath-cluster-")))
    command = [sys.executable, "-m", "tests.cluster.supervisor", cluster.state, KUBERNETES]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=cluster.environ, start_new_session=True, **pipes) as supervisor:
        cluster.pid = int(supervisor.stdout.readline())
        cluster.wait_until((cluster.state / "isolated").exists, timeout_s=30)
        images.load_system_images(cluster)
        cluster.wait_until((cluster.state / "started").exists)
        cluster.kubectl("apply", "--filename", cluster.state / "cluster-dns.yaml")
        images.build_base_image(cluster)
        images.load_dnspath_image(cluster)
        cluster.kubectl("--namespace=kube-system", "rollout", "status", "deployment/coredns", "--timeout=120s")
        yield cluster
