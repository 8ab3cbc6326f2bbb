// The Python module. _native.pyi describes it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "context.h"

namespace tailrace {
namespace {

constexpr char kCapsuleName[] = "tailrace.kernels.Machine";

class Machine {
 public:
  Machine(const InstructionSet& isa, int threads, bool bfloat16)
      : isa_(isa), context_(threads, bfloat16) {}

  void run(const char* calls, size_t count, const Slot* slots) {
    const std::lock_guard<std::mutex> lock(running_);
    for (size_t index = 0; index < count; ++index) {
      Call call;
      std::memcpy(&call, calls + index * sizeof call, sizeof call);
      View views[kMaxOperands];
      for (int i = 0; i < kMaxOperands; ++i) {
        const auto& [slot, view] = call.operands[i];
        views[i] = view;
        if (slot < 0) continue;
        views[i].address += slots[slot].address;
        views[i].rows = slots[slot].rows;
      }
      if (views[0].rows > 0) isa_.execute(context_, call.op, views, call.parameters);
    }
  }

 private:
  const InstructionSet& isa_;
  Context context_;
  std::mutex running_;
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

template <typename Body>
PyObject* translating_errors(const Body& body) {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* panel_widths(PyObject*, PyObject*) {
  PyObject* widths = PyDict_New();
  if (!widths) return nullptr;
  for (const InstructionSet* isa : instruction_sets()) {
    PyObject* width = PyLong_FromLong(isa->panel_width);
    const bool stored = width && PyDict_SetItemString(widths, isa->name, width) == 0;
    Py_XDECREF(width);
    if (!stored) {
      Py_DECREF(widths);
      return nullptr;
    }
  }
  return widths;
}

void destroy(PyObject* capsule) {
  delete static_cast<Machine*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

PyObject* create(PyObject*, PyObject* args) {
  const char* name;
  int threads, bfloat16;
  if (!PyArg_ParseTuple(args, "sip", &name, &threads, &bfloat16)) return nullptr;
  return translating_errors([&] {
    if (threads < 1) throw std::invalid_argument("threads must be at least 1");
    for (const InstructionSet* isa : instruction_sets()) {
      if (std::strcmp(isa->name, name) != 0) continue;
      auto machine = std::make_unique<Machine>(*isa, threads, bfloat16);
      PyObject* capsule = PyCapsule_New(machine.get(), kCapsuleName, destroy);
      if (capsule) machine.release();
      return capsule;
    }
    throw std::invalid_argument("this machine does not run that instruction set");
  });
}

PyObject* run(PyObject*, PyObject* args) {
  PyObject* capsule;
  const char *calls, *slot_bytes;
  Py_ssize_t calls_size, slots_size;
  if (!PyArg_ParseTuple(args, "Oy#y#", &capsule, &calls, &calls_size, &slot_bytes, &slots_size)) {
    return nullptr;
  }
  auto* machine = static_cast<Machine*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  if (!machine) return nullptr;
  return translating_errors([&] {
    if (calls_size % sizeof(Call) != 0 || slots_size % sizeof(Slot) != 0) {
      throw std::runtime_error("the native kernels are out of date; build them again");
    }
    std::vector<Slot> slots(slots_size / sizeof(Slot));
    std::copy_n(slot_bytes, slots_size, reinterpret_cast<char*>(slots.data()));
    {
      const WithoutGil released;
      machine->run(calls, calls_size / sizeof(Call), slots.data());
    }
    return Py_BuildValue("");
  });
}

PyMethodDef methods[] = {
    {"panel_widths", panel_widths, METH_NOARGS, nullptr},
    {"create", create, METH_VARARGS, nullptr},
    {"run", run, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace tailrace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&tailrace::definition); }
