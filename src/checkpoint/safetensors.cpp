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

constexpr std::array<StoredType, 11> kStoredTypes{
    {{"F32", DType::f32},
     {"BF16", DType::bf16},
     {"F16", DType::f16},
     {"F8_E4M3", DType::e4m3},
     {"F8_E8M0", DType::e8m0},
     {"F64", DType::f64},
     {"U8", DType::u8},
     {"I8", DType::u8},  // Only packed codes come so, and their sign means nothing.
     {"I16", DType::i16},
     {"I32", DType::i32},
     {"I64", DType::i64}}};

std::vector<std::byte> header_of(const File& file) {
  constexpr std::string_view kLfsPointer = "version https://git-lfs";
  constexpr std::size_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
  const std::string path = file.path().string();
  const std::vector<std::byte> start = file.read(0, std::min(file.size(), kLfsPointer.size()));
  if (std::ranges::equal(start, std::as_bytes(std::span(kLfsPointer))))
    refuse("{} is a Git LFS pointer, not the weights: run `git lfs pull`", path);
  HeaderLength length = 0;
  if (file.size() < sizeof length) refuse("{} is not a safetensors file: it has {} bytes", path, file.size());
  std::memcpy(&length, start.data(), sizeof length);
  if (length > kMaxHeaderBytes)
    refuse("{} is not a safetensors file: it claims a header of {} bytes", path, length);
  if (length > file.size() - sizeof length) refuse("{} is truncated inside its header", path);
  return file.read(sizeof length, length);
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

// The bytes of one tensor, counted from the end of the header.
struct Extent {
  std::int64_t first;
  std::int64_t end;
  const std::string* name = nullptr;
};

Extent extent_of(const HeaderEntry& entry, std::size_t data_bytes) {
  const std::vector<std::int64_t>& offsets = sizes_in(entry.data_offsets, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse("data_offsets must be a start and an end");
  if (static_cast<std::size_t>(offsets[1]) > data_bytes) {
    refuse("it ends at byte {} of {}, so the file is truncated", offsets[1], data_bytes);
  }
  const auto view = TensorView::packed(nullptr, dtype_in(entry), Dims(sizes_in(entry.shape, "shape")));
  if (const std::size_t stored = offsets[1] - offsets[0]; view.span_bytes() != stored) {
    refuse("{} {} needs {} bytes, but has {}", to_string(view.dtype), to_string(view.shape),
           view.span_bytes(), stored);
  }
  return {offsets[0], offsets[1]};
}

void refuse_overlaps(std::vector<Extent>& extents, const std::string& path) {
  std::ranges::stable_sort(extents, {}, &Extent::first);
  for (std::size_t i = 1; i < extents.size(); ++i) {
    if (extents[i - 1].end > extents[i].first)
      refuse("{}: tensors {} and {} overlap", path, brief(*extents[i - 1].name), brief(*extents[i].name));
  }
}

}  // namespace

std::string_view safetensors_name(DType dtype) {
  return std::ranges::find(kStoredTypes, dtype, &StoredType::second)->first;
}

StoredTensors open_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const File>(path);
  const std::vector<std::byte> header = header_of(*file);
  const auto data_start = static_cast<std::int64_t>(sizeof(HeaderLength) + header.size());
  StoredTensors tensors;
  std::vector<Extent> extents;
  for_each_header_entry(header, "the header of " + path.string(), [&](const HeaderEntry& entry) {
    try {
      Extent extent = extent_of(entry, file->size() - data_start);
      const auto [place, is_new] = tensors.try_emplace(entry.name, file, data_start + extent.first,
                                                       dtype_in(entry), Dims(sizes_in(entry.shape, "shape")));
      if (!is_new) refuse("it is listed twice");
      extent.name = &place->first;
      if (extent.end > extent.first) extents.push_back(extent);
    } catch (const InvalidArgument& problem) {
      refuse("{}: tensor {}: {}", path.string(), brief(entry.name), problem.what());
    }
  });
  refuse_overlaps(extents, path.string());
  return tensors;
}

const StoredTensor& tensor_in(const StoredTensors& tensors, std::string_view name,
                              const std::filesystem::path& path) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) refuse("{} has no tensor {}", path.string(), brief(name));
  return found->second;
}

}  // namespace samebits
