"""When the daemon started. The helpers of its pool are told the same time."""

import os
import time

STARTED_VARIABLE = "FLEETD_STARTED"
STARTED = float(os.environ.get(STARTED_VARIABLE) or time.time())
