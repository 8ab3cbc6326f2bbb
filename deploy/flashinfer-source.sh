#!/bin/sh
# Print the FlashInfer to install: from git if FLASHINFER_REPO or FLASHINFER_COMMIT is set, and
# otherwise the release that pyproject.toml pins.
set -eu

if [ -z "${FLASHINFER_REPO:-}${FLASHINFER_COMMIT:-}" ]; then
    # The image has a CUDA toolkit of its own.
    python3 "$(dirname "$0")/../scripts/requirements.py" cuda | grep '^flashinfer'
    exit
fi
repo=${FLASHINFER_REPO:-https://github.com/flashinfer-ai/flashinfer.git}
echo "flashinfer-python[cu13] @ git+${repo#git+}${FLASHINFER_COMMIT:+@$FLASHINFER_COMMIT}"
