"""`dnspath kube render` and `dnspath kube run`."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from dnspath.cli import flags
from dnspath.cli.common import new_app, say
from dnspath.errors import InputError, parse_flag
from dnspath.units import parse_duration_s, parse_share

if TYPE_CHECKING:
    from dnspath.kube.request import Request

app = new_app()
app.info.help = "Run the comparison in a Kubernetes cluster, or print its manifests."

_VARIANTS = "as-is, service, replica-N, nodelocal, cache or cache-notrack"
_Texts = list[str] | None


def _shared(
    scenario: flags.Scenario = None,
    *,
    image: Annotated[str, Option(metavar="I", help="The image built from dnspath's Dockerfile.")],
    context: Annotated[str | None, Option(metavar="C", help="The kubeconfig's context to use.")] = None,
    namespace: Annotated[str | None, Option("--namespace", "-n", metavar="NS", help="Where the load runs.")] = None,
    name: flags.Name = None,
    names: flags.Names = None,
    type: flags.Type = None,
    expect: flags.Expect = None,
    profile: flags.Profile = None,
    ndots: flags.Ndots = None,
    search: flags.Search = None,
    options: flags.Options = None,
    nameserver: flags.Nameserver = None,
    rate: flags.Rate = None,
    duration: flags.Duration = None,
    warmup: flags.Warmup = None,
    drain: flags.Drain = None,
    slow: flags.Slow = None,
    arrivals: flags.Arrivals = None,
    workers: Annotated[str | None, Option(metavar="N", help="Pods that make the load, spread over nodes.")] = None,
    seed: flags.Seed = None,
    label: Annotated[str | None, Option(metavar="L", help="The run's variant name; of several, its start.")] = None,
    like: Annotated[str | None, Option(metavar="POD", help="Take this pod's node and DNS settings.")] = None,
    like_label: Annotated[_Texts, Option(metavar="KEY", help="And this label of its. May be repeated.")] = None,
    node: Annotated[_Texts, Option(metavar="NAME", help="Run the load here. May be repeated.")] = None,
    node_selector: Annotated[_Texts, Option(metavar="KEY=VALUE", help="Or on such nodes. May be repeated.")] = None,
    tolerate: Annotated[_Texts, Option(metavar="TAINT", help="KEY[=VALUE][:EFFECT]. May be repeated.")] = None,
    cpu: Annotated[str, Option(metavar="CORES", help="The request of each pod that makes load.")] = "500m",
    limit_cpu: Annotated[bool, Option("--limit-cpu", help="Also limit CPU to the requests, for a quota.")] = False,
    memory: Annotated[str, Option(metavar="SIZE", help="Each container's limit.")] = "1Gi",
    pull_secret: Annotated[_Texts, Option(metavar="NAME", help="An imagePullSecret. May be repeated.")] = None,
    privileged_namespace: Annotated[str | None, Option(metavar="NS", help="Where hostNetwork pods run.")] = None,
    dns_service: Annotated[str, Option(metavar="NS/NAME", help="Cluster DNS's Service.")] = "kube-system/kube-dns",
    cache_upstream: Annotated[_Texts, Option(metavar="IP", help="Where a launched cache sends outside names.")] = None,
    start_timeout: Annotated[str, Option(metavar="S", help="How long a pod may take to start.")] = "5m",
    allow_public: flags.AllowPublic = False,
    no_stop_on_failures: flags.NoStopOnFailures = False,
) -> None:
    """The options of both commands."""


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """They arrive in the command's `**given`."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind is each.KEYWORD_ONLY]
    scenario, image, *others = inspect.signature(_shared).parameters.values()
    command.__signature__ = inspect.Signature([scenario, image, *own, *others])  # type: ignore[attr-defined]
    command.__annotations__ |= _shared.__annotations__
    return command


@app.command()
@_with_shared_options
def render(
    *,
    variant: Annotated[list[str] | None, Option(metavar="V", help=f"{_VARIANTS} (as-is).")] = None,
    observe: Annotated[bool, Option("--observe", help="Add a hostNetwork observer on each node.")] = False,
    max_p99: Annotated[str | None, Option(metavar="TIME", help="The Job fails above this p99.")] = None,
    max_stalled: Annotated[str | None, Option(metavar="SHARE", help="Or above this share stalled.")] = None,
    max_failed: Annotated[str | None, Option(metavar="SHARE", help="Or above this share failed.")] = None,
    **given: Any,
) -> None:
    """Print the manifests of one run, to review and apply yourself."""
    from dnspath.kube import render as manifests

    limits = {}
    for flag, parse, text in (
        ("p99", parse_duration_s, max_p99),
        ("stalled", parse_share, max_stalled),
        ("failed", parse_share, max_failed),
    ):
        if text is not None:
            parse_flag(f"--max-{flag}", parse, text)
            limits[f"DNSPATH_MAX_{flag.upper()}"] = text.strip()
    print(manifests.render(_request(given, variant, observe), limits, say), end="")


@app.command()
@_with_shared_options
def run(
    *,
    variant: Annotated[
        list[str] | None, Option(metavar="V", help=f"replicas, {_VARIANTS}. May be repeated (service and a cache).")
    ] = None,
    repeat: flags.Repeat = None,
    cool_down: Annotated[str | None, Option(metavar="S", help="Between runs (until their entries expire).")] = None,
    out: flags.Out = None,
    no_observe: Annotated[bool, Option("--no-observe", help="Start no observers on the nodes.")] = False,
    no_capture: flags.NoCapture = False,
    no_stop_on_conntrack: flags.NoStopOnConntrack = False,
    **given: Any,
) -> None:
    """Run each variant in the cluster, bring the results home, report, and delete what was made."""
    from dnspath.cli.kube_display import Display
    from dnspath.cli.series import INTERRUPTED_EXIT_CODE
    from dnspath.kube.runner import Runner

    given |= {"repeat": repeat, "no_capture": no_capture, "no_stop_on_conntrack": no_stop_on_conntrack}
    cool_down_s = None if cool_down is None else parse_flag("--cool-down", parse_duration_s, cool_down)
    display = Display()
    runner = Runner(_request(given, variant, not no_observe), display, out=out, cool_down_s=cool_down_s)
    try:
        with display:
            runner.run()
    except KeyboardInterrupt:
        say("Interrupted.")
        raise Exit(INTERRUPTED_EXIT_CODE) from None
    finally:
        if runner.runs and runner.folder:
            display.present(runner.runs, runner.folder)


def _request(given: dict[str, Any], variants: list[str] | None, observe: bool) -> "Request":
    from dnspath.engine.target import parse_nameservers
    from dnspath.kube import settings
    from dnspath.kube.kubectl import Kubectl
    from dnspath.kube.paths import AS_IS, parse_variant
    from dnspath.kube.request import Request, scenario_for_cluster
    from dnspath.scenario.fields import as_words
    from dnspath.servers.plan import plain_address

    def one(key: str, parse: Callable[[str], Any]) -> Any:
        return None if given[key] is None else parse_flag(f"--{key.replace('_', '-')}", parse, given[key])

    def each(key: str, parse: Callable[[str], Any]) -> tuple[Any, ...]:
        words = (word for text in given[key] or () for word in as_words(text))
        return tuple(parse_flag(f"--{key.replace('_', '-')}", parse, word) for word in dict.fromkeys(words))

    given["variant"] = variants
    scenario, notes = scenario_for_cluster(given["scenario"], given)
    namespace = one("namespace", settings.parse_name)
    request = Request(
        scenario,
        settings.PodSettings(
            image=one("image", settings.parse_image),
            pull_secrets=each("pull_secret", settings.parse_name),
            cpu=one("cpu", settings.parse_cpu),
            memory_bytes=one("memory", settings.parse_memory_bytes),
            limit_cpu=given["limit_cpu"],
            nodes=each("node", settings.parse_name),
            node_selector=dict(each("node_selector", settings.parse_selector)),
            tolerations=each("tolerate", settings.parse_toleration),
            namespace=namespace,
            privileged_namespace=one("privileged_namespace", settings.parse_name),
            start_timeout_s=one("start_timeout", parse_duration_s),
        ),
        Kubectl(given["context"], namespace),
        variants=each("variant", parse_variant),
        nameservers=parse_nameservers(given["nameserver"] or ()),
        label=one("label", settings.parse_run_label),
        like=one("like", lambda text: settings.parse_name(text.removeprefix("pod/"))),
        like_labels=each("like_label", str),
        observe=observe,
        dns_service=one("dns_service", settings.parse_service),
        cache_upstreams=each("cache_upstream", plain_address),
    )
    if request.like_labels and not request.like:
        raise InputError("--like-label takes a label from the pod named by --like; give that too")
    if request.nameservers and request.variants and AS_IS not in request.variants:
        raise InputError(f"--nameserver belongs to the variant {AS_IS}; add --variant {AS_IS}, or leave it out")
    for note in notes:
        say(f"Note: {note}")
    return request
