#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "checkpoint/header_entries.hpp"
#include "checkpoint/json.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using HeaderLength = std::uint64_t;
using StoredType = std::pair<std::string_view, DType>;

constexpr std::array<StoredType, 10> kStoredTypes{{{"F32", DType::f32},
                                                   {"BF16", DType::bf16},
                                                   {"F16", DType::f16},
                                                   {"F8_E4M3", DType::e4m3},
                                                   {"F8_E8M0", DType::e8m0},
                                                   {"F64", DType::f64},
                                                   {"U8", DType::u8},
                                                   {"I16", DType::i16},
                                                   {"I32", DType::i32},
                                                   {"I64", DType::i64}}};

std::span<const std::byte> header_of(std::span<const std::byte> file, const std::string& path) {
  constexpr std::string_view kLfsPointer = "version https://git-lfs";
  if (std::string_view(reinterpret_cast<const char*>(file.data()), file.size()).starts_with(kLfsPointer)) {
    refuse("{} is a Git LFS pointer, not the weights: run `git lfs pull`", path);
  }
  HeaderLength length = 0;
  if (file.size() < sizeof length) refuse("{} is not a safetensors file: it has {} bytes", path, file.size());
  std::memcpy(&length, file.data(), sizeof length);
  if (length > SafetensorsFile::kMaxHeaderBytes) {
    refuse("{} is not a safetensors file: it claims a header of {} bytes", path, length);
  }
  if (length > file.size() - sizeof length) refuse("{} is truncated inside its header", path);
  return file.subspan(sizeof length, length);
}

const std::vector<std::int64_t>& sizes_in(const HeaderEntry::Sizes& field, const char* key) {
  if (!field) refuse("{} must be a list of sizes", key);
  return *field;
}

DType dtype_in(const HeaderEntry& entry) {
  if (!entry.dtype) refuse("it has no dtype");
  const auto* known = std::ranges::find(kStoredTypes, *entry.dtype, &StoredType::first);
  if (known == kStoredTypes.end()) refuse("dtype {} is not supported", brief(*entry.dtype));
  return known->second;
}

TensorView view_of(const HeaderEntry& entry, std::span<const std::byte> data) {
  const std::vector<std::int64_t>& offsets = sizes_in(entry.data_offsets, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse("data_offsets must be a start and an end");
  if (static_cast<std::size_t>(offsets[1]) > data.size()) {
    refuse("it ends at byte {} of {}, so the file is truncated", offsets[1], data.size());
  }
  const auto view =
      TensorView::packed(data.data() + offsets[0], dtype_in(entry), Dims(sizes_in(entry.shape, "shape")));
  if (const std::size_t stored = offsets[1] - offsets[0]; view.span_bytes() != stored) {
    refuse("{} {} needs {} bytes, but has {}", to_string(view.dtype), to_string(view.shape),
           view.span_bytes(), stored);
  }
  return view;
}

void refuse_overlaps(const NamedTensors& tensors, const std::string& path) {
  std::vector<const NamedTensors::value_type*> by_address;
  for (const auto& entry : tensors) {
    if (entry.second.elements() > 0) by_address.push_back(&entry);
  }
  std::ranges::stable_sort(by_address, {}, [](const auto* entry) { return entry->second.data; });
  for (std::size_t i = 1; i < by_address.size(); ++i) {
    const auto& [earlier_name, earlier] = *by_address[i - 1];
    const auto& [name, tensor] = *by_address[i];
    if (earlier.as<std::byte>() + earlier.span_bytes() > tensor.as<std::byte>()) {
      refuse("{}: tensors {} and {} overlap", path, brief(earlier_name), brief(name));
    }
  }
}

}  // namespace

std::string_view safetensors_name(DType dtype) {
  return std::ranges::find(kStoredTypes, dtype, &StoredType::second)->first;
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path, Misaligned misaligned)
    : path_(path), file_(path) {
  const auto header = header_of(file_.bytes(), path.string());
  const auto data = file_.bytes().subspan(sizeof(HeaderLength) + header.size());
  for_each_header_entry(header, "the header of " + path.string(), [&](const HeaderEntry& entry) {
    try {
      tensors_.insert_or_assign(entry.name, view_of(entry, data));
    } catch (const InvalidArgument& problem) {
      refuse("{}: tensor {}: {}", path.string(), brief(entry.name), problem.what());
    }
  });
  refuse_overlaps(tensors_, path.string());
  for (auto& [name, view] : tensors_) {
    if (misaligned == Misaligned::leave || is_aligned(view)) continue;
    const TensorView aligned = realigned_.emplace_back(Tensor::copy_of(view, Device::cpu()));
    evict(view);
    view = aligned;
  }
}

const TensorView& SafetensorsFile::at(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) refuse("{} has no tensor {}", path_.string(), brief(name));
  return found->second;
}

void SafetensorsFile::refuse_changed() const {
  if (file_.has_changed()) refuse("{} was overwritten after the model read it", path_.string());
}

void SafetensorsFile::evict(const TensorView& tensor) const {
  file_.evict({tensor.as<std::byte>(), tensor.span_bytes()});
}

}  // namespace samebits
