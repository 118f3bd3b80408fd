"""Builds the cluster's images with buildah and hands them to containerd. There is no registry."""

import shutil

from tests.cluster.prepare import DEBIAN, KUBERNETES, ROOT, WHEELS

IMAGE = "localhost/dnspath:test"
_PAUSE = "#include <signal.h>\n#include <unistd.h>\nint main(void) { signal(SIGTERM, _exit); for (;;) pause(); }\n"


def _from_scratch(cluster, tag, source, *settings):
    container = cluster.on_node("buildah", "from", "scratch").strip()
    cluster.on_node("buildah", "add", container, source, "/")
    cluster.on_node("buildah", "config", *settings, container)
    cluster.on_node("buildah", "commit", "--rm", container, tag)


def _load(cluster, tag):
    archive = cluster.state / "image.tar"
    cluster.on_node("buildah", "push", tag, f"docker-archive:{archive}:{tag}")
    cluster.on_node("ctr", "--namespace=k8s.io", "images", "import", archive)
    archive.unlink()


def load_system_images(cluster):
    cluster.on_node("gcc", "-static", "-xc", "-", "-o", cluster.state / "pause", input=_PAUSE)
    shutil.copy(KUBERNETES / "bin/coredns", cluster.state)
    for program in ("pause", "coredns"):
        _from_scratch(cluster, f"localhost/{program}:test", cluster.state / program, f'--entrypoint=["/{program}"]')
        _load(cluster, f"localhost/{program}:test")


def build_base_image(cluster):
    _from_scratch(cluster, "localhost/base:test", DEBIAN / "base.tar", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin")


def load_dnspath_image(cluster, *options):
    """The project's own Dockerfile, on the offline base."""
    offline = [f"--volume={DEBIAN / 'debs'}:/offline/debs:ro", f"--volume={WHEELS}:/offline/wheels:ro"]
    base = ["--pull-never", "--build-arg=BASE=localhost/base:test"]
    cluster.on_node("buildah", "build", "--isolation=chroot", *base, *offline, *options, f"--tag={IMAGE}", ROOT)
    _load(cluster, IMAGE)
