#pragma once

#include <cstdint>
#include <functional>

#include "checkpoint/stored_tensor.hpp"
#include "core/host_link.hpp"

namespace samebits {

// One matrix on its way into a model's memory, on loading or in an update.
struct Write {
  // Gets rows from `first` on, on the model's device, and queues their encoding on the default stream.
  using Encode = std::function<void(const TensorView& band, std::int64_t first)>;

  StoredTensor source;  // [N, K]
  TensorView target;    // [N, K]. Without `encode`, the source is copied there, or rounded to its dtype.
  Encode encode;
  DType encoded_from = DType::bf16;  // The source is first rounded to this, as a checkpoint would hold it.
  bool is_main = true;               // Of the writes to one weight, only one is.
};

// Whether two matrices hold the same values: floats of different types once they are rounded to `dtype`.
bool same_values(const StoredTensor& one, const StoredTensor& other, DType dtype);

// Makes writes a band of rows at a time, so that no whole matrix is held twice.
class Writer {
 public:
  // Bands start at multiples of this, so that cutting changes no bit of a format with such blocks.
  static constexpr std::int64_t kBandUnit = 128;

  // A dry one writes nothing, for a load that only counts bytes.
  explicit Writer(Device device, bool is_dry = false) : device_(device), is_dry_(is_dry), on_host_(device) {}

  [[nodiscard]] bool is_dry() const { return is_dry_; }

  // Takes all the memory that write() will need.
  void reserve(const Write& write);
  void write(const Write& write);

 private:
  TensorView in_memory(const StoredTensor& band);
  [[nodiscard]] TensorView on_device(const TensorView& band) const;
  void round(const TensorView& band, const TensorView& out) const;

  Device device_;
  bool is_dry_;
  // These serve every matrix in turn: a model may have tens of thousands.
  HostBuffer on_host_;
  Tensor on_device_;
  Tensor rounded_;
  Tensor row_numbers_;
};

}  // namespace samebits
