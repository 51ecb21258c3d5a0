"""Writes what torch knows of the GPUs to the file that is named, as a line of JSON.

The probe is a process of its own, since a broken driver can make these calls hang.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch


def main() -> None:
    count = torch.cuda.device_count()
    facts: dict[str, object] = {"torch": torch.__version__, "gpus": count}
    if count:
        facts["card"] = ", ".join(dict.fromkeys(map(torch.cuda.get_device_name, range(count))))
        facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True).stdout
        facts["driver"] = answer.partition("\n")[0]
    Path(sys.argv[1]).write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main()
