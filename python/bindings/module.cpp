#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "samebits/error.hpp"
#include "samebits/op.hpp"

namespace samebits {
namespace {

void set_python_error(const char* name, const std::exception& error) {
  // Unlike PyErr_SetString, this takes a path that is not UTF-8.
  PyErr_Format(nb::module_::import_("samebits.errors").attr(name).ptr(), "%s", error.what());
}

void translate_exception(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    set_python_error("InvalidArgument", error);
  } catch (const DeviceError& error) {
    set_python_error("DeviceError", error);
  } catch (const Error& error) {
    set_python_error("Error", error);
  }
}

void bind(nb::module_& module) {
  // Other libraries keep modules alive at exit, which would be reported as leaks of ours.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_exception);
  module.attr("VERSION") = SAMEBITS_VERSION;
  module.attr("NUMERICS_VERSION") = kNumericsVersion;
  module.def("why_gpu_unusable", [](int gpu) { return why_unusable(Device::cuda(gpu)); });
  module.def("gpu_name", [](int gpu) { return gpu_info(gpu).name; });
  bind_checkpoint(module);
  bind_ranks(module);
  bind_process_group(module);
  bind_model(module);
  bind_engine(module);
  bind_divergence(module);
  bind_ops(module);
  bind_allocation(module);
  bind_op_inputs(module);
  bind_hardware(module);
}

}  // namespace
}  // namespace samebits

NB_MODULE(_native, module) { samebits::bind(module); }
