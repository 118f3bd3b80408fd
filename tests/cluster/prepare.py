"""Downloads what the cluster tests need, since they themselves have no network: `python -m tests.cluster.prepare`.

Each piece is kept in the cache folder beside a stamp of what was asked for, and fetched again only when that changes.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dnspath" / "cluster"
KUBERNETES = CACHE / "kubernetes"  # a conda environment
DEBIAN = CACHE / "debian"  # base.tar, and in debs/ what the Dockerfile installs on it
WHEELS = CACHE / "wheels"

# Kubelet refuses cgroup v1 from 1.35 on.
_CONDA_PACKAGES = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")] + [
    "etcd",
    "coredns",
    "cni-plugins",
]
_PROGRAMS = {  # and the Debian package of each
    "buildah": "buildah",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "debootstrap": "debootstrap",
    "gcc": "gcc",
    "ip": "iproute2",
    "iptables": "iptables",
    "nft": "nftables",
    "openssl": "openssl",
    "runc": "runc",
}


def what_is_missing():
    """Why the cluster cannot start on this machine, or None."""
    if os.geteuid() != 0:
        return "the cluster needs root"
    if not Path("/sys/fs/cgroup/memory").is_dir():
        return "the cluster needs cgroup v1"
    if packages := [package for program, package in _PROGRAMS.items() if not shutil.which(program)]:
        return f"the cluster needs these Debian packages: {' '.join(packages)}"
    return None


def is_prepared():
    return all(_is_fetched(folder, wanted) for folder, _, wanted in _pieces())


def _run(*command):
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-3000:]}")
    return done.stdout


def _fetch_kubernetes(folder, packages):
    if not shutil.which("micromamba"):
        sys.exit("the Kubernetes programs come from conda-forge: install micromamba")
    _run("micromamba", "create", "--yes", "--quiet", "--prefix", folder, "--channel", "conda-forge", *packages)


def _fetch_debian(folder, packages):
    """A base image whose apt and pip install from /offline, so that the Dockerfile runs unchanged with no network."""
    root, debs = folder / "root", folder / "debs"
    debs.mkdir(parents=True)
    _run("unshare", "--mount", "debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", root)
    _run("chroot", root, "apt-get", "clean")
    _run("chroot", root, "apt-get", "update")
    _run("chroot", root, "apt-get", "install", "--yes", "--download-only", "--no-install-recommends", *packages)
    index = []
    for number, fetched in enumerate(sorted((root / "var/cache/apt/archives").glob("*.deb"))):
        deb = fetched.rename(debs / f"{number}.deb")
        digest = hashlib.sha256(deb.read_bytes()).hexdigest()
        where = f"Filename: ./{deb.name}\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"
        index.append(_run("dpkg-deb", "--field", deb) + where)
    (debs / "Packages").write_text("\n".join(index))
    (root / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/offline/debs ./\n")
    (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /offline/wheels\n")
    (root / "etc/resolv.conf").write_text("")  # debootstrap copied this machine's
    unwanted = ["./var/lib/apt/lists/*", "./var/cache/apt/*.bin", "./usr/share/doc/*", "./usr/share/locale/*"]
    _run("tar", "-cf", folder / "base.tar", "-C", root, *(f"--exclude={pattern}" for pattern in unwanted), ".")
    shutil.rmtree(root)


def _fetch_wheels(folder, wanted):
    requirements, _ = wanted
    for_the_base = ["--python-version=3.11", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt"]
    _run(sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *for_the_base, *requirements)


def _pieces():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = project["project"]["dependencies"] + project["build-system"]["requires"]
    debian_packages = re.search(r"--no-install-recommends ([a-z -]+)", (ROOT / "Dockerfile").read_text())[1].split()
    return [
        (KUBERNETES, _fetch_kubernetes, _CONDA_PACKAGES),
        (DEBIAN, _fetch_debian, debian_packages),
        (WHEELS, _fetch_wheels, (requirements, (ROOT / "constraints.txt").read_text())),
    ]


def _is_fetched(folder, wanted):
    stamp = folder.with_suffix(".stamp")
    return folder.is_dir() and stamp.exists() and stamp.read_text() == repr(wanted)


def _fetch(piece):
    folder, fetch, wanted = piece
    if not _is_fetched(folder, wanted):
        print(f"fetching {folder}\n", end="", flush=True)  # in one write, since three threads print
        folder.with_suffix(".stamp").unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        fetch(folder, wanted)
        folder.with_suffix(".stamp").write_text(repr(wanted))


def main():
    if reason := what_is_missing():
        sys.exit(reason)
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(_fetch, _pieces()))


if __name__ == "__main__":
    main()
