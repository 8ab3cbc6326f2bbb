// Stands in for csrc/module.cpp on Arm, where the tests have no Python. arm_machine.py drives it.
//
// Without arguments, it lists the instruction sets that it finds. Given a number of threads and
// whether weights are bfloat16, it serves until its input ends: it reads a `Request` and the
// operands' memory, and writes back that memory and a line, which is empty or an error.
#include <cstdio>

#include "context.h"

// Unrolling and inlining change no result, and would take most of the time to compile.
#undef TAILRACE_INLINE
#define TAILRACE_INLINE inline
#undef TAILRACE_UNROLL
#define TAILRACE_UNROLL

#include "isa/detect.cpp"
#include "isa/neon.cpp"
#include "pool.cpp"

namespace tailrace {

extern const InstructionSet kPortable{"portable", 0, nullptr};  // Only listed.

struct Request {
  int64_t bytes;
  Call call;  // An operand with a slot has an offset in the memory for an address.
};

std::string run(Context& context, const Call& call, const char* memory) {
  View views[kMaxOperands];
  for (int i = 0; i < kMaxOperands; ++i) {
    views[i] = call.operands[i].view;
    if (call.operands[i].slot >= 0) views[i].address += reinterpret_cast<int64_t>(memory);
  }
  try {
    if (views[0].rows > 0) kNeon.execute(context, call.op, views, call.parameters);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

void serve(int threads, bool bfloat16) {
  Context context(threads, bfloat16);
  Scratch operands;
  for (Request request; std::fread(&request, sizeof request, 1, stdin);) {
    char* memory = operands.reserve<char>(request.bytes);
    if (std::fread(memory, 1, request.bytes, stdin) != size_t(request.bytes)) return;
    const std::string error = run(context, request.call, memory);
    std::fwrite(memory, 1, request.bytes, stdout);
    std::puts(error.c_str());
    std::fflush(stdout);
  }
}

}  // namespace tailrace

int main(int count, char** arguments) {
  if (count == 3) {
    tailrace::serve(std::atoi(arguments[1]), std::atoi(arguments[2]));
    return 0;
  }
  for (const auto* set : tailrace::instruction_sets()) {
    std::printf("%s %d\n", set->name, set->panel_width);
  }
}
