#!/bin/sh
# compile-kernels.sh FOLDER CAPABILITY... compiles FlashInfer's and Triton's kernels, with no card.
# A worker finds them with FOLDER on PYTHONPATH and TRITON_CACHE_MANAGER=triton_cache:CompiledFirst.
set -eu

mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/.."
FLASHINFER_WORKSPACE_BASE=$(mktemp -d)
trap 'rm -r "$FLASHINFER_WORKSPACE_BASE"' EXIT
export FLASHINFER_WORKSPACE_BASE FLASHINFER_NVCC_LAUNCHER="sh $PWD/scripts/lean-nvcc.sh"
export TRITON_CACHE_DIR="$folder/triton-kernels" TRITON_STORE_BINARY_ONLY=1

for card; do
    python -m scripts.compile_flashinfer --for image --card "$card" \
        --into "$folder/flashinfer-modules"
    python -m scripts.compile_triton --card "$card"
done
cp deploy/kernels/*.py "$folder"
