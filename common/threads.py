"""Make torch's idle CPU threads sleep. OpenMP reads these settings when torch is imported.

By default they spin for milliseconds. If another program is busy, a spinning thread holds the core
that the thread it waits for needs. A short spin keeps the speed of an idle machine.
"""

import os

if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
