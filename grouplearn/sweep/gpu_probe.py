"""A script that prints, as JSON, each visible GPU's free memory and UUID, or why it cannot be used."""

import json
import sys


def _format_error_summary(error: Exception) -> str:
    """Return the first line of `error`. In a CUDA error, the other lines are debugging advice."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _probe_gpus() -> list[dict[str, int | str]]:
    import torch

    gpus: list[dict[str, int | str]] = []
    for index in range(torch.cuda.device_count()):
        try:
            # A GPU for which this build of torch has no kernels fails only when a kernel is launched.
            torch.ones(2, device=f"cuda:{index}").sum().item()
            uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
            gpus.append({"free_bytes": torch.cuda.mem_get_info(index)[0], "uuid": uuid})
        except Exception as error:
            gpus.append({"problem": _format_error_summary(error)})
    return gpus


if __name__ == "__main__":
    try:
        print(json.dumps(_probe_gpus()))
    except Exception as error:
        sys.exit(_format_error_summary(error))
