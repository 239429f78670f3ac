#include "samebits/model.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <vector>

#include "bindings.hpp"
#include "core/refuse.hpp"
#include "dlpack.hpp"
#include "engine/lockstep.hpp"
#include "samebits/hardware.hpp"

namespace samebits {
namespace {

using Array = nb::ndarray<nb::ro>;

Model load(const std::filesystem::path& folder, int gpu, bool fp8, std::optional<bool> copy_weights,
           nb::handle on_progress, PlantedFault fault, CacheFormat cache, bool draft_head,
           std::shared_ptr<Lockstep> ranks) {
  const auto report = [&](std::size_t done, std::size_t total) {
    const nb::gil_scoped_acquire gil;
    raise_pending_signal();
    if (!on_progress.is_none()) on_progress(done, total);
  };
  const nb::gil_scoped_release unlocked;
  return Model(folder, {.device = gpu < 0 ? Device::cpu() : Device::cuda(gpu),
                        .quant = fp8 ? Quant::fp8 : Quant::as_stored,
                        .copy_weights = copy_weights,
                        .fault = fault,
                        .on_progress = report,
                        .cache = cache,
                        .draft_head = draft_head,
                        .ranks = std::move(ranks)});
}

TensorView view_of(std::string_view name, const Array& array) {
  if (array.ndim() > Dims::kMaxRank) refuse("tensor {} has {} axes", name, array.ndim());
  return {.data = const_cast<void*>(array.data()),
          .dtype = dtype_of(name, array.dtype()),
          .device = device_of(name, array.device_type(), array.device_id()),
          .shape = Dims(std::span(array.shape_ptr(), array.ndim())),
          .strides = Dims(std::span(array.stride_ptr(), array.ndim()))};
}

// Each part is a dict of tensors. An update waits for all work on the GPU, so the producer's streams have
// finished.
void update_tensors(Model& model, const nb::iterator& parts) {
  std::vector<Array> borrowed;
  const auto next = [&]() -> std::optional<Model::Weights> {
    const nb::gil_scoped_acquire gil;
    borrowed.clear();
    const nb::object part = nb::module_::import_("builtins").attr("next")(parts, nb::none());
    if (part.is_none()) return std::nullopt;
    Model::Weights views;
    for (const auto [key, tensor] : nb::cast<nb::dict>(part)) {
      const auto name = nb::cast<std::string>(key);
      Array& array = borrowed.emplace_back();
      if (!nb::try_cast(tensor, array)) refuse("tensor {} cannot be shared through DLPack", name);
      views.emplace(name, view_of(name, array));
    }
    return views;
  };
  const nb::gil_scoped_release unlocked;
  model.update_weights_in_parts(next);
}

}  // namespace

void bind_model(nb::module_& module) {
  using nb::arg;
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("architecture", &ModelInfo::architecture)
      .def_prop_ro("device", [](const ModelInfo& info) { return to_string(info.device); })
      .def_prop_ro("profile", [](const ModelInfo& info) { return arithmetic_profile(info.device); })
      .def_prop_ro("dtype", [](const ModelInfo& info) { return to_string(info.dtype); })
      .def_ro("fp8", &ModelInfo::fp8)
      .def_ro("exl3", &ModelInfo::exl3)
      .def_ro("mxfp4", &ModelInfo::mxfp4)
      .def_ro("vocabulary", &ModelInfo::vocabulary)
      .def_ro("context_limit", &ModelInfo::context_limit)
      .def_ro("layers", &ModelInfo::layers)
      .def_ro("sparse_layers", &ModelInfo::sparse_layers)
      .def_ro("experts_per_token", &ModelInfo::experts_per_token)
      .def_ro("indexed_layers", &ModelInfo::indexed_layers)
      .def_ro("blocks_per_token", &ModelInfo::blocks_per_token)
      .def_ro("recurrent", &ModelInfo::recurrent)
      .def_ro("layers_in_files", &ModelInfo::layers_in_files)
      .def_ro("config", &ModelInfo::config);
  nb::enum_<PlantedFault>(module, "PlantedFault")
      .value("none", PlantedFault::none)
      .value("batch_rounding", PlantedFault::batch_rounding)
      .value("route_order", PlantedFault::route_order);
  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("sixteen_bit", CacheFormat::sixteen_bit)
      .value("fp8", CacheFormat::fp8)
      .value("nvfp4", CacheFormat::nvfp4);
  nb::class_<Model>(module, "Model")
      .def_prop_ro("info", &Model::info)
      .def(
          "weights_sha256", [](const Model& model) { return model.weights_sha256(); }, without_gil)
      .def_prop_ro("weights_version", &Model::weights_version)
      .def("update_tensors", update_tensors, arg("parts"))
      .def(
          "update_from_folder",
          [](Model& model, const std::filesystem::path& folder) { model.update_weights(folder); },
          arg("folder"), without_gil);
  module.def("check_config", Model::check_config);
  module.def("load", load, arg("folder"), arg("gpu"), arg("fp8"), arg("copy_weights").none(),
             arg("on_progress").none(), arg("fault") = PlantedFault::none,
             arg("cache") = CacheFormat::sixteen_bit, arg("draft_head") = false, arg("ranks") = nb::none());
}

}  // namespace samebits
