"""`tenserve serve`."""

import gc
import logging
import os
import sys

from tenserve.commands.settings_flags import with_settings
from tenserve.settings import Settings

# How long a thread that wants the interpreter's lock waits before it is handed over. At the
# default of 5 ms, a busy event loop would stall a model between every two of its kernels.
_SWITCH_SECONDS = 0.0005
# A few dozen requests in flight hold more objects than the default, and none of them is garbage.
_YOUNG_OBJECTS = 10_000


@with_settings
def serve(settings: Settings) -> None:
    """Serve models over HTTP; with no path, a demo. Each flag is also a TENSERVE_* variable."""
    from tenserve.host import run_host
    from tenserve.serving.service import Service

    sys.setswitchinterval(_SWITCH_SECONDS)
    # Modules live for good, so collections need not pause the server to look through them.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    service = Service(settings)
    run_host(service)
    if service.busy:
        # A thread cannot be stopped inside a compiler or a kernel, and Python would wait for it.
        logging.shutdown()
        os._exit(0)
