#!/bin/sh
# As FLASHINFER_NVCC_LAUNCHER, this leaves out six of the eight files of kernels in each module of
# attention: those for unpaged keys and for custom masks, which Tailrace never calls. Their symbols
# stay undefined, and the loader looks for a function only when it is called.
for word; do
    shift
    case $word in
    *_ragged_*_mask_?.cu | *_mask_[23].cu) set -- "$@" -x cu /dev/null ;;
    *) set -- "$@" "$word" ;;
    esac
done
exec "$@"
