#include "torch.hpp"

#include <algorithm>
#include <array>

#include "core/refuse.hpp"

namespace samebits::torch {
namespace {

// The references are never dropped, since Python may be gone when statics are destroyed.
struct Library {
  PyTypeObject* tensor_type;
  PyTypeObject* parameter_type;
  nb::handle increment_version;
  std::array<nb::handle, 4> watchers;
  const ExchangeApi* exchange;
};

Library load_library() {
  const nb::module_ torch = nb::module_::import_("torch");
  const auto keep = [](nb::object object) { return object.release().ptr(); };
  const auto hidden = [&](const char* name) { return keep(torch.attr("_C").attr(name)); };
  const nb::object capsule = torch.attr("Tensor").attr("__dlpack_c_exchange_api__");
  const auto* exchange =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange == nullptr) throw nb::python_error();
  while (exchange != nullptr && exchange->major != 1) exchange = exchange->older;
  if (exchange == nullptr || exchange->borrow == nullptr)
    throw Error("this PyTorch does not offer version 1 of DLPack's C exchange API");
  return {.tensor_type = reinterpret_cast<PyTypeObject*>(keep(torch.attr("Tensor"))),
          .parameter_type = reinterpret_cast<PyTypeObject*>(keep(torch.attr("nn").attr("Parameter"))),
          .increment_version = hidden("_increment_version"),
          .watchers = {hidden("_len_torch_dispatch_stack"), hidden("_is_torch_function_mode_enabled"),
                       hidden("_are_functorch_transforms_active"), hidden("_is_tracing")},
          .exchange = exchange};
}

const Library& library() {
  // No guarded initialisation: an import may hand the GIL to a thread that would then wait at the guard.
  static constinit std::optional<Library> loaded;
  if (!loaded) loaded = load_library();
  return *loaded;
}

}  // namespace

const ExchangeApi& exchange_api() { return *library().exchange; }

bool is_tensor(nb::handle object) { return PyObject_TypeCheck(object.ptr(), library().tensor_type) != 0; }

bool is_plain_tensor(nb::handle object) {
  const Library& torch = library();
  return Py_TYPE(object.ptr()) == torch.tensor_type || Py_TYPE(object.ptr()) == torch.parameter_type;
}

std::optional<TensorView> borrow(nb::handle tensor, std::string_view name) {
  nb::dlpack::dltensor borrowed;
  if (library().exchange->borrow(tensor.ptr(), &borrowed) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (borrowed.ndim > Dims::kMaxRank) refuse("tensor {} has more than {} axes", name, Dims::kMaxRank);
  if (borrowed.dtype == nb::dtype<bool>()) borrowed.dtype = dlpack_dtype(DType::u8);
  const auto rank = static_cast<std::size_t>(borrowed.ndim);
  return TensorView{.data = static_cast<std::byte*>(borrowed.data) + borrowed.byte_offset,
                    .dtype = dtype_of(name, borrowed.dtype),
                    .device = device_of(name, borrowed.device.device_type, borrowed.device.device_id),
                    .shape = Dims(std::span(borrowed.shape, rank)),
                    .strides = Dims(std::span(borrowed.strides, rank))};
}

nb::object lend(const TensorView& view, nb::handle owner) {
  std::array<std::size_t, Dims::kMaxRank> shape{};
  std::ranges::copy(view.shape, shape.begin());
  return nb::cast(
      nb::ndarray<nb::pytorch>(view.data, view.rank(), shape.data(), owner, nullptr, dlpack_dtype(view.dtype),
                               view.device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value,
                               view.device.is_cuda() ? view.device.index : 0));
}

void mark_written(const nb::list& tensors) { library().increment_version(tensors); }

bool is_watched() {
  return std::ranges::any_of(library().watchers,
                             [](nb::handle is_active) { return nb::cast<bool>(nb::bool_(is_active())); });
}

Stream current_stream(Device device) {
  void* stream = nullptr;
  if (device.is_cuda() &&
      library().exchange->current_stream(nb::device::cuda::value, device.index, &stream) != 0)
    throw nb::python_error();
  return static_cast<Stream>(stream);
}

}  // namespace samebits::torch
