"""Print requirements, to install them without building the project.

The argument is `base` (all that the package needs), `gateway` (its share of that), or an extra.
"""

import sys
import tomllib
from pathlib import Path

WORKER_ONLY = (
    "huggingface-hub",
    "jinja2",
    "llguidance",
    "numpy",
    "pillow",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
    "xxhash",
)

pyproject = Path(__file__).parent.parent / "pyproject.toml"
project = tomllib.loads(pyproject.read_text())["project"]
base = project["dependencies"]
gateway = [line for line in base if not line.startswith(WORKER_ONLY)]
groups = {"base": base, "gateway": gateway, **project["optional-dependencies"]}
print(*groups[sys.argv[1]], sep="\n")
