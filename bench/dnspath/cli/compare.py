from dnspath.cli import flags
from dnspath.cli.common import new_app, say

app = new_app()


@app.command()
def compare(
    scenario: flags.Scenario = None,
    variant: flags.Variants = None,
    rate: flags.Rate = None,
    duration: flags.Duration = None,
    warmup: flags.Warmup = None,
    repeat: flags.Repeat = None,
    name: flags.Name = None,
    names: flags.Names = None,
    profile: flags.Profile = None,
    ndots: flags.Ndots = None,
    search: flags.Search = None,
    options: flags.Options = None,
    arrivals: flags.Arrivals = None,
    workers: flags.Workers = None,
    no_capture: flags.NoCapture = False,
    seed: flags.Seed = None,
    out: flags.Out = None,
) -> None:
    """Build a small cluster of network namespaces, run each variant in it, and print the comparison."""
    given = dict(locals())
    from dnspath.analysis.report import write_report
    from dnspath.cli.series import Series
    from dnspath.lab.measure import check, measure
    from dnspath.results.folder import results_dir
    from dnspath.scenario.files import choose_variants
    from dnspath.scenario.overrides import scenario_from_flags

    loaded, notes = scenario_from_flags(scenario or "default", given)
    variants = choose_variants(loaded, variant or ())
    specs = loaded.run_specs(variants)
    notes += tuple(
        f"{chosen.name} keeps its own {key}, whatever --{key} says"
        for chosen in variants
        for key in ("profile", "ndots", "search")
        if given[key] and key in chosen.pod
    )
    check(specs)
    for line in filter(None, [loaded.description.strip(), *(f"Note: {note}" for note in notes)]):
        say(line)
    series = Series(results_dir(out, loaded.name), measure)
    series.make_all(specs)
    series.present()
    report = write_report(series.runs, series.folder)
    print(f"Report:  {report}\nPlot:    {report.with_name('latency.png')}")
