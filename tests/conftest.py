import os
import tempfile
from pathlib import Path

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Compiled kernels are shared between test runs, but never with the user's own cache.
os.environ.setdefault("TENSERVE_CACHE_DIR", str(Path(tempfile.gettempdir(), "tenserve-test-cache")))
