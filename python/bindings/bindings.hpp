// The parts of samebits._native. Its types are declared in samebits/_native.pyi.
#pragma once

#include <nanobind/nanobind.h>

namespace samebits {

namespace nb = nanobind;

void bind_checkpoint(nb::module_& module);
void bind_process_group(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_model(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_divergence(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_allocation(nb::module_& module);
void bind_op_inputs(nb::module_& module);
void bind_hardware(nb::module_& module);

// Needs the GIL.
inline void raise_pending_signal() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace samebits
