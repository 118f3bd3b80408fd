"""Statistics, loss attribution, the gate, plots and the report. Reads results, and nothing that runs load."""
