# First, so that onnxruntime starts without telemetry.
import certgsvd  # noqa: F401
