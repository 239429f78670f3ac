#include "samebits/hardware.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "numerics/tensor_core.hpp"
#include "samebits/samebits.h"

namespace samebits {

void bind_hardware(nb::module_& module) {
  module.attr("ABI_VERSION") = SAMEBITS_ABI_VERSION;
  module.def("gpu_count", gpu_count);
  module.def("gpu_capability", [](int gpu) { return gpu_info(gpu).compute_capability; });
  module.def("gpu_sm_count", [](int gpu) { return gpu_info(gpu).sm_count; });
  module.def("arithmetic_profile",
             [](int gpu) { return arithmetic_profile(gpu < 0 ? Device::cpu() : Device::cuda(gpu)); });
  module.def("force_portable_kernels", force_portable_kernels);
  module.def("compiled_architectures", compiled_architectures);
  module.def("twin_instruction_set", [] { return to_string(tensor_core::instruction_sets().back()); });
}

}  // namespace samebits
