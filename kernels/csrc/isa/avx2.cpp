#if defined(__x86_64__)

#include <immintrin.h>

#include "../context.h"

TAILRACE_BEGIN_TARGET("avx2,fma,f16c")
namespace tailrace::avx2 {
namespace {
#include "../simd/avx2.h"
// The operations are written over the layer above.
#include "../ops/execute.h"
}  // namespace
}  // namespace tailrace::avx2
TAILRACE_END_TARGET

namespace tailrace {
extern const InstructionSet kAvx2{"avx2", avx2::kPanelWidth, avx2::execute};
}

#endif
