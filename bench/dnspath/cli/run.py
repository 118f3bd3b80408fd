from dnspath.cli import flags
from dnspath.cli.common import new_app, say
from dnspath.errors import parse_flag

app = new_app()


@app.command()
def run(
    scenario: flags.Scenario = None,
    resolv_conf: flags.ResolvConf = None,
    nameserver: flags.Nameserver = None,
    name: flags.Name = None,
    names: flags.Names = None,
    type: flags.Type = None,
    expect: flags.Expect = None,
    profile: flags.Profile = None,
    ndots: flags.Ndots = None,
    search: flags.Search = None,
    options: flags.Options = None,
    rate: flags.Rate = None,
    duration: flags.Duration = None,
    warmup: flags.Warmup = None,
    drain: flags.Drain = None,
    slow: flags.Slow = None,
    arrivals: flags.Arrivals = None,
    users: flags.Users = None,
    workers: flags.Workers = None,
    reuse_sockets: flags.ReuseSockets = False,
    no_capture: flags.NoCapture = False,
    repeat: flags.Repeat = None,
    seed: flags.Seed = None,
    label: flags.Label = "run",
    out: flags.Out = None,
    allow_public: flags.AllowPublic = False,
    no_stop_on_conntrack: flags.NoStopOnConntrack = False,
    no_stop_on_failures: flags.NoStopOnFailures = False,
) -> None:
    """Run the load from where you stand: a pod, a node. Outside a pod, name the target."""
    given = dict(locals())
    from dnspath.cli.series import Series, from_here
    from dnspath.results.folder import results_dir
    from dnspath.scenario.fields import check_label
    from dnspath.scenario.overrides import scenario_from_flags

    loaded, notes = scenario_from_flags(scenario, given)
    for note in notes:
        say(f"Note: {note}")
    specs = loaded.run_specs([parse_flag("--label", check_label, label)])
    measure = from_here(specs, resolv_conf, nameserver)
    series = Series(results_dir(out, loaded.name if scenario else label), measure)
    series.make_all(specs)
    series.present()
