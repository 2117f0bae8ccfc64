"""The hardware line that goes with every figure."""

import platform
import re
from pathlib import Path

from cxrflow.hardware import usable_cores


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    bf16 = "with" if "bf16" in info else "without"
    return f"{name[1] if name else platform.processor()}, {usable_cores()} cores, {bf16} bf16"
