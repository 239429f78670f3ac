#include "capi/values.hpp"

#include <fmt/core.h>

namespace samebits::capi {
namespace {

template <class Enum>
consteval bool numbered(std::initializer_list<std::pair<Enum, std::uint32_t>> pairs) {
  for (const auto& [enumerator, number] : pairs) {
    if (static_cast<std::uint32_t>(enumerator) != number) return false;
  }
  return pairs.size() == kValueCount<Enum>;
}

static_assert(numbered<Device::Kind>({{Device::Kind::cpu, SAMEBITS_CPU},
                                      {Device::Kind::cuda, SAMEBITS_CUDA}}));
static_assert(numbered<DType>({{DType::f32, SAMEBITS_F32},
                               {DType::bf16, SAMEBITS_BF16},
                               {DType::f16, SAMEBITS_F16},
                               {DType::e4m3, SAMEBITS_E4M3},
                               {DType::e8m0, SAMEBITS_E8M0},
                               {DType::f64, SAMEBITS_F64},
                               {DType::u8, SAMEBITS_U8},
                               {DType::i16, SAMEBITS_I16},
                               {DType::i32, SAMEBITS_I32},
                               {DType::i64, SAMEBITS_I64}}));
static_assert(Dims::kMaxRank == SAMEBITS_MAX_RANK);

bool is_absent(const samebits_tensor& tensor) { return tensor.rank == 0 && tensor.data == nullptr; }

}  // namespace

void check_below(const Place& place, std::uint32_t value, std::uint32_t count) {
  if (value >= count) place.refuse(fmt::format("must be from 0 to {}, not {}", count - 1, value));
}

void convert_value(const Place& place, const samebits_device& from, Device& to) {
  convert_value({"kind", &place}, from.kind, to.kind);
  if (to.is_cuda() ? from.index < 0 : from.index != 0) {
    Place{"index", &place}.refuse(
        fmt::format("must be {}, not {}", to.is_cuda() ? "at least 0" : "0 for the CPU", from.index));
  }
  to.index = from.index;
}

void convert_value(const Place& place, const samebits_tensor& from, TensorView& to) {
  if (is_absent(from)) place.refuse("is missing");
  if (from.rank < 1 || from.rank > SAMEBITS_MAX_RANK)
    Place{"rank", &place}.refuse(fmt::format("must be from 1 to {}, not {}", SAMEBITS_MAX_RANK, from.rank));
  to.data = from.data;
  convert_value({"device", &place}, from.device, to.device);
  convert_value({"dtype", &place}, from.dtype, to.dtype);
  to.shape = Dims(std::span(from.shape).first(from.rank));
  to.strides = Dims(std::span(from.strides).first(from.rank));
}

void convert_value(const Place& place, const samebits_tensor& from, std::optional<TensorView>& to) {
  if (!is_absent(from)) convert_value(place, from, to.emplace());
}

void convert_value(const Place& place, const samebits_exl3_experts* from, Exl3ExpertViews& to) {
  if (from == nullptr) place.refuse("is a null pointer");
  to = from->views;
}

TensorView vector_at(const Place& place, const void* data, DType dtype, std::size_t count, Device device) {
  constexpr std::size_t kMaxCount = std::size_t{1} << 56;  // More than any address space holds.
  if (count > kMaxCount) place.refuse(fmt::format("cannot have {} elements", count));
  if (data == nullptr && count > 0) place.refuse("is a null pointer");
  return TensorView::packed(data, dtype, {static_cast<std::int64_t>(count)}, device);
}

}  // namespace samebits::capi
