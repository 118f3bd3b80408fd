"""The messages between the process that keeps a run's folder and the workers that make its load.

They are Locust's own custom messages, so a lone process, `--processes` and remote workers all take the same path.
"""

PREPARE = "dnspath_prepare"  # the plan, and this worker's share; repeated until READY answers it
READY = "dnspath_ready"  # where this worker's load will go, or why it cannot
GO = "dnspath_go"  # when to start
REPORT = "dnspath_report"  # lookups since the last one; the final one says so
STOP = "dnspath_stop"  # end the schedule, and drain for at most so long

INTERRUPTED = "it was interrupted"  # the reason for a stop by a signal
REPORT_EVERY_S = 0.5
SIGNAL_DRAIN_S = 12.0  # two default timeouts, and still time to seal within a pod's 30 s of grace
