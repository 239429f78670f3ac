#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "checkpoint/safetensors.hpp"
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

nb::tuple read_tensor(const std::filesystem::path& path, std::string_view name) {
  const SafetensorsFile file(path);
  const TensorView& tensor = file.at(name);
  return nb::make_tuple(to_string(tensor.dtype), std::vector(tensor.shape.begin(), tensor.shape.end()),
                        nb::bytes(tensor.data, tensor.span_bytes()));
}

void bind(nb::module_& module) {
  // Other libraries keep modules alive at exit, which would be reported as leaks of ours.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_exception);
  module.attr("VERSION") = SAMEBITS_VERSION;
  module.attr("NUMERICS_VERSION") = kNumericsVersion;
  module.def("why_gpu_unusable", [](int gpu) { return why_unusable(Device::cuda(gpu)); });
  module.def("gpu_name", [](int gpu) { return gpu_info(gpu).name; });
  module.def("read_tensor", read_tensor);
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
