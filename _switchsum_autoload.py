"""What `import torch` calls, through the entry point `torch.backends`.

It is outside the package, since importing that registers a backend. Without SWITCHSUM_ENABLE,
torch must stay as it is.
"""

import os
import sys


def autoload() -> None:
    if os.environ.get("SWITCHSUM_ENABLE", "").strip() in ("", "0"):
        return
    try:
        from switchsum import settings

        settings.enabled()
    except Exception as error:  # torch would turn it into a failure of its own import
        print(f"switchsum: this process runs without switchsum: {error!r}", file=sys.stderr)
