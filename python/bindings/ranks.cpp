#include <fmt/core.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "engine/lockstep.hpp"
#include "runtime/links.hpp"
#include "samebits/samebits.h"

namespace samebits {
namespace {

void make_ranks(Lockstep* self, int rank, int size, const std::vector<std::pair<int, int>>& sockets, int gpu,
                bool on_one_machine, const std::string& version, const std::string& nccl_library) {
  std::vector<Link> links;
  links.reserve(sockets.size());
  for (const auto& [data, pulse] : sockets) links.push_back({data, pulse});
  const nb::gil_scoped_release unlocked;
  new (self) Lockstep(
      {rank, size, gpu < 0 ? Device::cpu() : Device::cuda(gpu), on_one_machine,
       fmt::format("samebits {} (ABI {}, numerics {})", version, SAMEBITS_ABI_VERSION, kNumericsVersion),
       nccl_library},
      std::move(links));
}

}  // namespace

void bind_ranks(nb::module_& module) {
  using nb::arg;
  nb::class_<Lockstep>(module, "Ranks", nb::is_weak_referenceable())
      .def("__init__", make_ranks, arg("rank"), arg("size"), arg("sockets"), arg("gpu"),
           arg("on_one_machine"), arg("version"), arg("nccl_library"))
      .def_prop_ro("has_failed", [](const Lockstep& lockstep) { return lockstep.ranks().has_failed(); });
  module.def("follow", follow, arg("ranks"), nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace samebits
