# Swaps in the CUDA worker:
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
# docs/hardware.md has a recipe for one model on two cards.
services:
  worker:
    image: tailrace-worker-cuda
    build:
      dockerfile: deploy/cuda.Dockerfile
      args:
        CARDS: ${CARDS:-8.0 9.0 12.0}
        FLASHINFER_REPO: ${FLASHINFER_REPO:-}
        FLASHINFER_COMMIT: ${FLASHINFER_COMMIT:-}
    environment:
      # Under `auto`, a container that lost its GPU would serve from the CPU unnoticed.
      TAILRACE_DEVICE: ${TAILRACE_DEVICE:-cuda}
      CUDA_DEVICE_ORDER: PCI_BUS_ID # As nvidia-smi numbers them.
      NCCL_P2P_DISABLE: ${NCCL_P2P_DISABLE:-0}
      NCCL_DEBUG: ${NCCL_DEBUG:-WARN}
    # Cards with no direct link talk through pinned shared memory, of which Docker allows little.
    shm_size: 2gb
    ulimits:
      memlock: -1
    healthcheck:
      # The first start downloads tens of gigabytes, and may then compile kernels.
      start_period: 3h
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              # Docker joins these with commas, so one entry may name several cards.
              device_ids: ["${GPUS:-0}"]
              capabilities: [gpu]
