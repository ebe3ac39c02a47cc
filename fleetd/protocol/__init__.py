"""What the daemon and its clients agree on.

`errors`, `places`, `sizes`, `figures` and `toolchain` load no third-party package, for quick commands.
"""

VERSION = "0.2.0.dev0"
