"""What the daemon and its clients agree on.

`errors`, `places`, `durations` and `toolchain` load no third-party package, so that quick commands can use them.
"""

VERSION = "0.1.0"
