"""Keep the libraries that halfbyte uses from reporting to their makers."""

import os
import sys


def switch_off() -> None:
    """Each library reads its variable as it loads; one that has loaded is told directly. A value
    that the user gave a variable stands."""
    if _disable("ORT_DISABLE_TELEMETRY") and (runtime := sys.modules.get("onnxruntime")):
        runtime.disable_telemetry_events()
    hub = sys.modules.get("huggingface_hub.constants")
    if _disable("HF_HUB_DISABLE_TELEMETRY") and hub:
        vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True


def _disable(variable: str) -> bool:
    os.environ[variable] = os.environ.get(variable) or "1"
    return os.environ[variable] == "1"
