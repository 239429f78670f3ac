#include "checkpoint/safetensors.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <limits>

#include "checkpoint/json.hpp"
#include "core/portable.hpp"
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

std::vector<std::int64_t> sizes_in(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    refuse("{} must be a list of sizes", key);
  }
  return list->get<std::vector<std::int64_t>>();
}

DType dtype_in(const Json& entry) {
  const auto stored = entry.find("dtype");
  if (stored == entry.end() || !stored->is_string()) refuse("it has no dtype");
  const auto* known = std::ranges::find(kStoredTypes, stored->get<std::string>(), &StoredType::first);
  if (known == kStoredTypes.end()) refuse("dtype {} is not supported", brief(*stored));
  return known->second;
}

TensorView view_of(const Json& entry, std::span<const std::byte> data) {
  const std::vector<std::int64_t> offsets = sizes_in(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse("data_offsets must be a start and an end");
  if (static_cast<std::size_t>(offsets[1]) > data.size()) {
    refuse("it ends at byte {} of {}, so the file is truncated", offsets[1], data.size());
  }
  const auto view =
      TensorView::packed(data.data() + offsets[0], dtype_in(entry), Dims(sizes_in(entry, "shape")));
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

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path), file_(path) {
  const auto header = header_of(file_.bytes(), path.string());
  const auto data = file_.bytes().subspan(sizeof(HeaderLength) + header.size());
  const Json entries = parse_json_object(header, "the header of " + path.string());
  for (const auto& [name, entry] : entries.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    try {
      tensors_.emplace(name, view_of(entry, data));
    } catch (const InvalidArgument& problem) {
      refuse("{}: tensor {}: {}", path.string(), brief(name), problem.what());
    }
  }
  refuse_overlaps(tensors_, path.string());
  for (auto& [name, view] : tensors_) {
    if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0) continue;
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

void SafetensorsFile::evict(const TensorView& tensor) const {
  file_.evict({tensor.as<std::byte>(), tensor.span_bytes()});
}

void write_safetensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  // Wider types go first, which leaves every tensor aligned.
  std::vector<const NamedTensors::value_type*> in_order;
  for (const auto& entry : tensors) in_order.push_back(&entry);
  std::ranges::stable_sort(in_order, std::greater(),
                           [](const auto* entry) { return size_of(entry->second.dtype); });

  Json entries = Json::object();
  std::size_t offset = 0;
  for (const auto* entry : in_order) {
    const auto& [name, view] = *entry;
    if (view.device.is_cuda() || !view.is_packed())
      refuse("tensor {} must be packed, on the CPU", brief(name));
    entries[name] = {{"dtype", std::ranges::find(kStoredTypes, view.dtype, &StoredType::second)->first},
                     {"shape", std::vector(view.shape.begin(), view.shape.end())},
                     {"data_offsets", {offset, offset + view.span_bytes()}}};
    offset += view.span_bytes();
  }
  std::string header = entries.dump();
  header.resize(round_up(header.size(), sizeof(HeaderLength)), ' ');
  const HeaderLength length = header.size();

  const std::filesystem::path draft = fmt::format("{}.{}.part", path.string(), getpid());
  std::ofstream file(draft, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
  for (const auto* entry : in_order) {
    file.write(entry->second.as<char>(), static_cast<std::streamsize>(entry->second.span_bytes()));
  }
  file.close();
  if (!file || std::rename(draft.c_str(), path.c_str()) != 0) {
    const std::error_code cause(errno, std::generic_category());
    std::remove(draft.c_str());
    refuse("cannot write {}: {}", path.string(), cause.message());
  }
}

}  // namespace samebits
