// Devices, their memory, and tuning tables.
#include <fmt/core.h>

#include <cstdlib>

#include "capi/convert.hpp"
#include "core/gpu.hpp"
#include "samebits/hardware.hpp"
#include "samebits/tuning.hpp"

using namespace samebits;
using namespace samebits::capi;

namespace {

Device usable(const Place& function, std::string_view name, const samebits_device& given) {
  Device device;
  convert_value({name, &function}, given, device);
  require_usable(device);
  return device;
}

// For a function whose only result is a text.
template <class Text>
samebits_status give_text(const Place& function, std::string_view name, const char** result,
                          const Text& text) {
  return guarded([&] {
    require_pointer(function, name, static_cast<const void*>(result));
    *result = lasting_text(text());
  });
}

}  // namespace

samebits_status samebits_gpu_count(int32_t* count) {
  return guarded([&] {
    require_pointer({"samebits_gpu_count"}, "count", count);
    *count = gpu_count();
  });
}

samebits_status samebits_describe_gpu(int32_t index, samebits_gpu_info* info) {
  return guarded([&] {
    samebits_gpu_info whole = load({"samebits_describe_gpu"}, info);
    const GpuInfo& gpu = gpu_info(index);
    whole.name = lasting_text(gpu.name);
    whole.compute_capability = gpu.compute_capability;
    whole.sm_count = gpu.sm_count;
    store(whole, info);
  });
}

samebits_status samebits_check_device(samebits_device device) {
  return guarded([&] { usable({"samebits_check_device"}, "device", device); });
}

samebits_status samebits_arithmetic_profile(samebits_device device, const char** profile) {
  const Place function{"samebits_arithmetic_profile"};
  return give_text(function, "profile", profile,
                   [&] { return arithmetic_profile(usable(function, "device", device)); });
}

samebits_status samebits_compiled_architectures(const char** names) {
  return give_text({"samebits_compiled_architectures"}, "names", names, [] {
    std::string text;
    for (const std::string& name : compiled_architectures()) text += (text.empty() ? "" : " ") + name;
    return text;
  });
}

samebits_status samebits_allocate(samebits_device device, size_t bytes, void** data) {
  return guarded([&] {
    const Place function{"samebits_allocate"};
    require_pointer(function, "data", static_cast<const void*>(data));
    const Device where = usable(function, "device", device);
    void* memory = nullptr;
    if (bytes > 0 && where.is_cuda()) {
      memory = gpu::allocate(where, bytes);
    } else if (bytes > 0 && posix_memalign(&memory, kAllocationAlignment, bytes) != 0) {
      function.fail(SAMEBITS_FAILURE, fmt::format("out of host memory for {} bytes", bytes));
    }
    *data = memory;
  });
}

samebits_status samebits_free(samebits_device device, void* data) {
  return guarded([&] {
    if (data == nullptr) return;
    const Device where = usable({"samebits_free"}, "device", device);
    const CurrentDevice current(where);
    where.is_cuda() ? gpu::release(data) : std::free(data);
  });
}

samebits_status samebits_copy(samebits_device target_device, void* target, samebits_device source_device,
                              const void* source, size_t bytes, void* stream) {
  return guarded([&] {
    const Place function{"samebits_copy"};
    const Device to = usable(function, "target_device", target_device);
    const Device from = usable(function, "source_device", source_device);
    copy(vector_at({"source", &function}, source, DType::u8, bytes, from),
         vector_at({"target", &function}, target, DType::u8, bytes, to), static_cast<Stream>(stream));
  });
}

samebits_status samebits_synchronize(samebits_device device, void* stream) {
  return guarded(
      [&] { synchronize(usable({"samebits_synchronize"}, "device", device), static_cast<Stream>(stream)); });
}

samebits_status samebits_load_tuning_table(const char* path) {
  return guarded([&] {
    require_pointer({"samebits_load_tuning_table"}, "path", path);
    load_tuning_table(path);
  });
}

samebits_status samebits_unload_tuning_table() { return guarded(unload_tuning_table); }

samebits_status samebits_tuning_table_card(const char** card) {
  return give_text({"samebits_tuning_table_card"}, "card", card, tuning_table_card);
}
