#if defined(__x86_64__)

#include <immintrin.h>

#include "../context.h"

TAILRACE_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
namespace tailrace::avx512_bf16 {
namespace {
#include "../simd/avx512_bf16.h"
// The operations are written over the layer above.
#include "../ops/execute.h"
}  // namespace
}  // namespace tailrace::avx512_bf16
TAILRACE_END_TARGET

namespace tailrace {
extern const InstructionSet kAvx512Bf16{"avx512_bf16", avx512_bf16::kPanelWidth,
                                        avx512_bf16::execute};
}

#endif
