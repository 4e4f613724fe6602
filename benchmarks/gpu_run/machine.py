"""What the run is on. Run as a program it prints that as JSON, so that the runner itself never opens the GPU."""

import json
from typing import Any

import torch

from disco_kernels.ops.selfcheck import describe_machine


def is_real_gpu() -> bool:
    """A stand-in can answer every question about the device, but its tensors live in the host's memory."""
    return torch.cuda.is_available() and torch.empty(1, device="cuda").untyped_storage().device.type == "cuda"


def probe() -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} sees no CUDA GPU")
    device = torch.device("cuda", 0)
    memory = torch.cuda.get_device_properties(device).total_memory
    return {"machine": describe_machine(device), "real": is_real_gpu(), "memory": memory}


if __name__ == "__main__":
    print(json.dumps(probe()))
