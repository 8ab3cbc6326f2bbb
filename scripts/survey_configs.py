"""What `tailrace doctor` says of each of several models, in one process.

python -m scripts.survey_configs FOLDER... [--tensor-parallel-size N]
"""

import argparse
import time
from pathlib import Path

from tailrace.cli.doctor.model import model
from tailrace.cli.doctor.runner import Finding
from tailrace.protocol.errors import SetupError


def verdict(folder: Path, ranks: int) -> tuple[bool, str]:
    """Whether the model would be batched, and how it would run or why it would not."""
    try:
        for finding in model({"model": str(folder), "tensor_parallel_size": ranks}):
            if isinstance(finding, Finding) and "batched" in finding.facts:
                return bool(finding.facts["batched"]), finding.message.removeprefix(f"{folder} ")
    except SetupError as error:
        return False, str(error)
    raise AssertionError(f"the check of {folder} reached no verdict")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    arguments, count = parser.parse_args(), 0
    for folder in arguments.folders:
        start = time.process_time()
        is_batched, how = verdict(folder, arguments.tensor_parallel_size)
        count += is_batched
        print(f"{time.process_time() - start:5.1f} s  {folder.name}: {how}", flush=True)
    print(f"{count} of {len(arguments.folders)} are batched")


if __name__ == "__main__":
    main()
