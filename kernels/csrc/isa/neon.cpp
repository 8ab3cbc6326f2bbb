#if defined(__aarch64__)

#include <arm_neon.h>

#include "../context.h"

#if defined(__clang__)
TAILRACE_BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD)
TAILRACE_BEGIN_TARGET(
    "+dotprod")  // g++ inlines nothing into an older architecture than the file's.
#else
TAILRACE_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace tailrace::neon {
namespace {
#include "../simd/neon.h"
// The operations are written over the layer above.
#include "../ops/execute.h"
}  // namespace
}  // namespace tailrace::neon
TAILRACE_END_TARGET

namespace tailrace {
extern const InstructionSet kNeon{"neon", neon::kPanelWidth, neon::execute};
}

#endif
