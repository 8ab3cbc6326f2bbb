// Replaces csrc/isa/: the real AVX-512 layer and operations, in instructions that any machine runs.
#include "context.h"
#include "intrinsics.h"

// Unrolling and inlining change no result, and would take most of the time to compile.
#undef TAILRACE_INLINE
#define TAILRACE_INLINE inline
#undef TAILRACE_UNROLL
#define TAILRACE_UNROLL

namespace tailrace::emulated {
namespace {
#include "simd/avx512_bf16.h"
// The operations are written over the layer above.
#include "ops/execute.h"
}  // namespace
}  // namespace tailrace::emulated

namespace tailrace {

std::vector<const InstructionSet*> instruction_sets() {
  static const InstructionSet set{"avx512_emulated", emulated::kPanelWidth, emulated::execute};
  return {&set};
}

}  // namespace tailrace
