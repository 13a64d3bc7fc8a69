"""Loading a model tells nobody about it."""

import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_onnxruntime_s_telemetry_never_starts(tmp_path):
    """It would upload after some seconds, but it stores a device identifier and its queue at once."""
    script = "import certgsvd; certgsvd.load('examples/fashion_mlp.onnx')"
    with socket.create_server(("127.0.0.1", 0)) as sink:
        # No other variables, since onnxruntime keeps quiet by itself where it finds those of a CI system.
        environment = {"HOME": str(tmp_path), "https_proxy": f"http://127.0.0.1:{sink.getsockname()[1]}"}
        subprocess.run([sys.executable, "-B", "-c", script], cwd=ROOT, env=environment, check=True)
    assert list(tmp_path.rglob("*")) == []
