"""Process 1 of the test cluster: gives its new namespaces their mounts and links, then starts Kubernetes in them.

It runs in the state folder. When it ends, the kernel ends every process of the cluster and drops the mounts and links.
"""

import json
import os
import secrets
import socket
import string
import subprocess
import sys
import time
from pathlib import Path

NODE = "node1"
NODE_IP = "10.200.0.1"
CONFIG = Path(__file__).with_name("config")

# Kubelet insists on these machine-wide values. It is shown files that hold them, and the real ones stay as they are.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def _run(command):
    subprocess.run(command.split(), check=True)


def _cover(target, text):
    stand_in = Path("covers", target.strip("/").replace("/", "."))
    stand_in.parent.mkdir(exist_ok=True)
    stand_in.write_text(f"{text}\n")
    _run(f"mount --bind {stand_in} {target}")


def _make_mounts(cgroups):
    # The cluster's own cgroups stand in for the roots, so that /kubepods lands inside them.
    _run("mount --mkdir -t tmpfs tmpfs cgroups")
    for hierarchy, folder in cgroups.items():
        _run(f"mount --mkdir --bind {folder} cgroups/{hierarchy}")
    _run("umount --recursive /sys")
    _run("mount -t sysfs sysfs /sys")
    _run("mount --move cgroups /sys/fs/cgroup")
    _run("mount -t tmpfs tmpfs /run")
    for folder in ("var/lib", "var/log", "var/tmp"):
        Path(folder).mkdir(parents=True)
        _run(f"mount --bind {folder} /{folder}")
    _cover("/etc/resolv.conf", "nameserver 127.0.0.1")
    _cover("/etc/hosts", f"127.0.0.1 localhost\n{NODE_IP} {NODE}")
    for name, value in _KUBELET_SYSCTLS.items():
        _cover(f"/proc/sys/{name}", value)
    _run("mount --make-rshared /")


def _make_network():
    socket.sethostname(NODE)
    _run("ip link set lo up")
    _run("ip link add node0 up type bridge")  # with no ports, it leads nowhere
    _run(f"ip address add {NODE_IP}/24 dev node0")
    _run("ip route add 10.96.0.0/16 dev node0")
    for name in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):  # both belong to the network namespace
        Path("/proc/sys/net", name).write_text("1")


def _write_configuration(programs):
    _run(
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout tls.key -out tls.crt -subj /CN=dnspath-test "
        f"-addext subjectAltName=IP:127.0.0.1,IP:{NODE_IP},IP:10.96.0.1"
    )
    values = {
        "state": Path.cwd(),
        "programs": programs,
        "admin_token": secrets.token_hex(),
        "visitor_token": secrets.token_hex(),
    }
    for template in CONFIG.iterdir():
        Path(template.name).write_text(string.Template(template.read_text()).substitute(values))


def _start(command):
    program = command.split()[0]
    with open(f"logs/{program}.log", "w") as log:
        subprocess.Popen(command.split(), stdout=log, stderr=log)


def _start_kubernetes():
    _start("etcd --data-dir=/run/etcd")
    _start("containerd --config=containerd.toml")
    _start(
        f"kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={NODE_IP} "
        "--service-cluster-ip-range=10.96.0.0/16 --tls-cert-file=tls.crt --tls-private-key-file=tls.key "
        "--token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged "
        "--service-account-issuer=dnspath-test --service-account-key-file=tls.key "
        "--service-account-signing-key-file=tls.key --kubelet-preferred-address-types=InternalIP"
    )
    while subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode:
        time.sleep(0.5)
    alone = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
    _start(
        f"kube-controller-manager {alone} --root-ca-file=tls.crt --service-account-private-key-file=tls.key "
        "--flex-volume-plugin-dir=/run/volume-plugins"
    )
    _start(f"kube-scheduler {alone}")
    _start(f"kubelet --kubeconfig=kubeconfig --config=kubelet.yaml --node-ip={NODE_IP}")
    _start(
        "kube-proxy --kubeconfig=kubeconfig --proxy-mode=iptables --cluster-cidr=10.244.0.0/24 "
        "--conntrack-max-per-core=0 --oom-score-adj=0"  # nf_conntrack_max is the whole machine's
    )


def main(programs, cgroups):
    assert os.getpid() == 1, "only the supervisor starts this, in new namespaces"
    _make_mounts(json.loads(cgroups))
    _make_network()
    _write_configuration(programs)
    Path("isolated").touch()
    _start_kubernetes()
    Path("started").touch()
    while True:
        os.wait()  # reaps the orphans of the whole namespace


if __name__ == "__main__":
    main(*sys.argv[1:])
