#include "allocation.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "samebits/error.hpp"
#include "torch.hpp"

namespace samebits::torch {
namespace {

// Inductor's generated code allocates with these. They skip the dispatcher, which takes most of the time of
// torch.empty. They are private, so each is None in a release without it.
struct Shortcuts {
  nb::handle empty_on_cpu;
  nb::handle empty_on_current_gpu;
  nb::handle current_gpu;
  nb::handle dtype_name;
  nb::handle byte_type;
};

Shortcuts load_shortcuts() {
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object core = torch.attr("_C");
  const nb::object guards = nb::getattr(nb::getattr(core, "_dynamo", nb::none()), "guards", nb::none());
  const auto keep = [](nb::handle owner, const char* name) {
    return nb::getattr(owner, name, nb::none()).release();
  };
  return {.empty_on_cpu = keep(guards, "_empty_strided_cpu"),
          .empty_on_current_gpu = keep(guards, "_empty_strided_cuda"),
          .current_gpu = keep(core, "_cuda_getDevice"),
          .dtype_name = PyUnicode_InternFromString("dtype"),
          .byte_type = keep(torch, "uint8")};
}

const Shortcuts& shortcuts() {
  static constinit std::optional<Shortcuts> loaded;  // Unguarded, as in torch.cpp.
  if (!loaded) loaded = load_shortcuts();
  return *loaded;
}

nb::handle shortcut_for(Device device) {
  const Shortcuts& all = shortcuts();
  if (!device.is_cuda()) return all.empty_on_cpu;
  const bool is_current = !all.current_gpu.is_none() && nb::cast<int>(all.current_gpu()) == device.index;
  return is_current ? all.empty_on_current_gpu : nb::none();
}

// None if there is no shortcut or it fails. The usual way then has the better message.
nb::object packed_tensor(Device device, std::span<const std::int64_t> shape, nb::handle dtype) {
  const nb::handle empty = shortcut_for(device);
  if (empty.is_none()) return nb::none();
  const auto rank = static_cast<Py_ssize_t>(shape.size());
  const nb::object sizes = nb::steal(PyTuple_New(rank));
  const nb::object strides = nb::steal(PyTuple_New(rank));
  if (!sizes.is_valid() || !strides.is_valid()) throw nb::python_error();
  std::int64_t stride = 1;
  for (Py_ssize_t axis = rank - 1; axis >= 0; --axis) {
    PyTuple_SET_ITEM(sizes.ptr(), axis, nb::int_(shape[axis]).release().ptr());
    PyTuple_SET_ITEM(strides.ptr(), axis, nb::int_(stride).release().ptr());
    if (shape[axis] < 0 || __builtin_mul_overflow(stride, std::max<std::int64_t>(shape[axis], 1), &stride))
      return nb::none();
  }
  PyObject* made =
      PyObject_CallFunctionObjArgs(empty.ptr(), sizes.ptr(), strides.ptr(), dtype.ptr(), nullptr);
  if (made != nullptr) return nb::steal(made);
  PyErr_Clear();
  return nb::none();
}

std::optional<nb::dlpack::dltensor> layout_of(nb::handle tensor) {
  nb::dlpack::dltensor layout;
  if (exchange_api().borrow(tensor.ptr(), &layout) == 0) return layout;
  PyErr_Clear();
  return std::nullopt;
}

// See quick_empty in samebits/_native.pyi. Nothing for a request that PyTorch should judge.
std::optional<Dims> shape_for(nb::handle request, const nb::dlpack::dltensor& x) {
  const bool is_list = PyList_Check(request.ptr());
  const std::size_t rank = is_list ? nb::len(request) : x.ndim;
  if (rank == 0 || rank > Dims::kMaxRank) return std::nullopt;
  std::array<std::int64_t, Dims::kMaxRank> sizes{};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const nb::handle size = is_list ? PyList_GET_ITEM(request.ptr(), axis) : request;
    if (!is_list && (request.is_none() || axis + 1 < rank)) {
      sizes.at(axis) = x.shape[axis];
    } else if (!PyLong_CheckExact(size.ptr()) || !nb::try_cast(size, sizes.at(axis))) {
      return std::nullopt;
    }
  }
  return Dims(std::span(sizes.data(), rank));
}

nb::object quick_empty(nb::handle x, nb::handle request, nb::handle dtype) {
  if (!is_plain_tensor(x) || is_watched()) return nb::none();
  const std::optional<nb::dlpack::dltensor> layout = layout_of(x);
  if (!layout) return nb::none();
  const bool is_cuda = layout->device.device_type == nb::device::cuda::value;
  const std::optional<Dims> shape = shape_for(request, *layout);
  if (!shape || (!is_cuda && layout->device.device_type != nb::device::cpu::value)) return nb::none();
  return packed_tensor(is_cuda ? Device::cuda(layout->device.device_id) : Device::cpu(),
                       {shape->begin(), shape->end()},
                       dtype.is_none() ? nb::getattr(x, shortcuts().dtype_name) : nb::borrow(dtype));
}

std::byte* first_byte(const nb::dlpack::dltensor& layout) {
  return static_cast<std::byte*>(layout.data) + layout.byte_offset;
}

}  // namespace

Workspace::Workspace(Device device, std::size_t bytes) {
  if (bytes == 0) return;
  std::byte* const memory = allocate_quickly(device, static_cast<std::int64_t>(bytes));
  bytes_ = {memory != nullptr ? memory : allocate(device, static_cast<std::int64_t>(bytes)), bytes};
}

std::byte* Workspace::allocate_quickly(Device device, std::int64_t bytes) {
  tensor_ = packed_tensor(device, {&bytes, 1}, shortcuts().byte_type);
  const std::optional<nb::dlpack::dltensor> layout = tensor_.is_none() ? std::nullopt : layout_of(tensor_);
  return layout ? first_byte(*layout) : nullptr;
}

std::byte* Workspace::allocate(Device device, std::int64_t bytes) {
  nb::dlpack::dltensor prototype;
  prototype.device = {device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value, device.index};
  prototype.ndim = 1;
  prototype.dtype = dlpack_dtype(DType::u8);
  prototype.shape = &bytes;
  std::string problem;
  const auto note = [](void* text, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  ManagedTensor* tensor = nullptr;
  if (exchange_api().allocate(&prototype, &tensor, &problem, note) != 0) {
    throw DeviceError(fmt::format("allocating a workspace of {} bytes on {}: {}", bytes, to_string(device),
                                  problem.substr(0, problem.find('\n'))));
  }
  managed_.reset(tensor);
  return first_byte(tensor->tensor);
}

}  // namespace samebits::torch

void samebits::bind_allocation(nb::module_& module) {
  module.def("quick_empty", torch::quick_empty, nb::arg().none(), nb::arg().none(), nb::arg().none());
}
