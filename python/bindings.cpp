// samebits._native. Its types are declared in samebits/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "checkpoint/safetensors.hpp"
#include "samebits/error.hpp"
#include "samebits/model.hpp"
#include "samebits/op.hpp"

namespace nb = nanobind;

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

// Needs the GIL.
void raise_pending_signal() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Lets Ctrl-C through, without waiting for the GIL before every op.
std::function<void()> signal_poll() {
  using Clock = std::chrono::steady_clock;
  return [next = Clock::time_point()]() mutable {
    if (Clock::now() < next) return;
    const nb::gil_scoped_acquire gil;
    raise_pending_signal();
    next = Clock::now() + std::chrono::milliseconds(50);
  };
}

Device device_of(int gpu) { return gpu < 0 ? Device::cpu() : Device::cuda(gpu); }

Model load(const std::filesystem::path& folder, int gpu, bool fp8, bool copy_weights,
           nb::handle on_progress) {
  const auto report = [&](std::size_t done, std::size_t total) {
    const nb::gil_scoped_acquire gil;
    raise_pending_signal();
    if (!on_progress.is_none()) on_progress(done, total);
  };
  const nb::gil_scoped_release unlocked;
  return Model(folder, {.device = device_of(gpu),
                        .quant = fp8 ? Quant::fp8 : Quant::as_stored,
                        .copy_weights = copy_weights,
                        .on_progress = report});
}

RunReport logits(const Model& model, const std::vector<Token>& tokens, std::int64_t chunk,
                 nb::handle on_rows) {
  const auto deliver = [&](const TensorView& rows) {
    const nb::gil_scoped_acquire gil;
    if (!on_rows.is_none()) on_rows(nb::bytes(rows.data, rows.span_bytes()));
  };
  const nb::gil_scoped_release unlocked;
  return model.logits(tokens, deliver, {.chunk = chunk, .poll = signal_poll()});
}

Generation generate(const Model& model, const std::vector<Token>& prompt, std::int64_t max_tokens,
                    const std::vector<Token>& stop_tokens, nb::handle on_token) {
  const auto deliver = [&](Token token) {
    const nb::gil_scoped_acquire gil;
    on_token(token);
  };
  const nb::gil_scoped_release unlocked;
  return model.generate(prompt, {.max_tokens = max_tokens, .stop_tokens = stop_tokens, .on_token = deliver},
                        {.poll = signal_poll()});
}

nb::tuple read_tensor(const std::filesystem::path& path, std::string_view name) {
  const SafetensorsFile file(path);
  const TensorView& tensor = file.at(name);
  return nb::make_tuple(to_string(tensor.dtype), std::vector(tensor.shape.begin(), tensor.shape.end()),
                        nb::bytes(tensor.data, tensor.span_bytes()));
}

void bind_results(const nb::module_& module) {
  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("architecture", &ModelInfo::architecture)
      .def_prop_ro("device", [](const ModelInfo& info) { return to_string(info.device); })
      .def_prop_ro("dtype", [](const ModelInfo& info) { return to_string(info.dtype); })
      .def_ro("fp8", &ModelInfo::fp8)
      .def_ro("exl3", &ModelInfo::exl3)
      .def_ro("vocabulary", &ModelInfo::vocabulary)
      .def_ro("context_limit", &ModelInfo::context_limit);
  nb::class_<RunReport>(module, "RunReport")
      .def_ro("logits_sha256", &RunReport::logits_sha256)
      .def_ro("variants", &RunReport::variants);
  nb::enum_<Finish>(module, "Finish")
      .value("stop_token", Finish::stop_token)
      .value("max_tokens", Finish::max_tokens)
      .value("context_limit", Finish::context_limit);
  nb::class_<Generation>(module, "Generation")
      .def_ro("tokens", &Generation::tokens)
      .def_ro("finish", &Generation::finish)
      .def_ro("prompt_seconds", &Generation::prompt_seconds)
      .def_ro("decode_seconds", &Generation::decode_seconds)
      .def_ro("report", &Generation::report);
}

void bind(nb::module_& module) {
  using nb::arg;
  nb::register_exception_translator(translate_exception);
  module.attr("VERSION") = SAMEBITS_VERSION;
  module.attr("NUMERICS_VERSION") = kNumericsVersion;
  module.attr("DEFAULT_CHUNK") = RunOptions().chunk;
  module.def("why_gpu_unusable", [](int gpu) { return why_unusable(Device::cuda(gpu)); });
  module.def("gpu_name", [](int gpu) { return gpu_info(gpu).name; });
  module.def("read_tensor", read_tensor);
  module.def("check_config", Model::check_config);

  bind_results(module);
  nb::class_<Model>(module, "Model")
      .def_prop_ro("info", &Model::info)
      .def("logits", logits, arg("tokens"), arg("chunk"), arg("on_rows").none())
      .def("generate", generate, arg("prompt"), arg("max_tokens"), arg("stop_tokens"), arg("on_token"));
  module.def("load", load, arg("folder"), arg("gpu"), arg("fp8"), arg("copy_weights"),
             arg("on_progress").none());
}

}  // namespace
}  // namespace samebits

NB_MODULE(_native, module) { samebits::bind(module); }
