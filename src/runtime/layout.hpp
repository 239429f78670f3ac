// The memory that a model's layers declare as they load. They keep the handles, which a Forward turns into
// views.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/work.hpp"
#include "samebits/attention.hpp"

namespace samebits {

// How ranks divide a RowCache: each keeps some rows of every page, or some whole pages.
enum class Division : std::uint8_t { none, rows, pages };

struct CacheShape {
  std::int64_t pages = 0;  // One page number serves all layers.
  std::int64_t page_size = 0;
  std::int64_t states = 0;  // One for each running sequence, and the saved ones.
  int max_drafts = 0;       // How many tokens a sequence may take back.
  Division division = Division::none;
};

// A tensor that is kept between passes.
struct CacheHandle {
  std::size_t index = 0;
};

// Some columns of a buffer that has a row for each token, and lasts through a pass.
struct ColumnsHandle {
  std::size_t buffer = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// A buffer with a row for each token, which lasts only through one step of a layer.
struct ScratchHandle {
  DType dtype = DType::f32;
  std::int64_t columns = 0;
  std::int64_t bytes_before = 0;  // For each row.
};

// The buffers that the engine fills or reads. Each has the columns of its layers side by side.
inline constexpr std::string_view kChosenExperts = "experts";
inline constexpr std::string_view kChosenBlocks = "blocks";
inline constexpr std::string_view kLookedUp = "looked_up";    // What Step::look_up finds on the host.
inline constexpr std::string_view kHeadState = "head_state";  // What a draft head goes on from.

// Declaring a name again gives the same handle, so layers can share a tensor, and one can be loaded anew.
class Layout {
 public:
  struct CachePart {
    DType dtype;
    std::function<Dims(const CacheShape&)> shape;   // Only axis 0 depends on the pages or the states.
    std::function<Tensor(const CacheShape&)> make;  // The content of a constant, such as RoPE's table.
  };

  struct Buffer {
    std::string name;
    DType dtype;
    std::int64_t columns = 0;
    std::map<std::string, ColumnsHandle> owners;
  };

  // Deals out the scratch of one step. All steps share the memory.
  class Scratch {
   public:
    explicit Scratch(Layout& layout) : layout_(layout) {}
    ScratchHandle take(DType dtype, std::int64_t columns);

   private:
    Layout& layout_;
    std::int64_t bytes_ = 0;
  };

  explicit Layout(CacheFormat cache_format = CacheFormat::sixteen_bit) : cache_format_(cache_format) {}

  [[nodiscard]] CacheFormat cache_format() const { return cache_format_; }

  // It starts with any content. Its size is linear in the pages, or in the states, but for rounding where
  // ranks divide the pages.
  CacheHandle cache(const std::string& name, DType dtype, std::function<Dims(const CacheShape&)> shape);
  CacheHandle cache(const std::string& name, CachePart part);
  ColumnsHandle columns(std::string_view buffer, const std::string& owner, DType dtype, std::int64_t count);
  // For a product that reads its input quantized.
  void reserve_quantized(std::int64_t columns);
  void work(const std::string& name, Work work) { work_[name] = work; }

  [[nodiscard]] const std::vector<CachePart>& cache_parts() const { return cache_parts_; }
  [[nodiscard]] const std::vector<Buffer>& buffers() const { return buffers_; }
  // Null if no layer has declared it.
  [[nodiscard]] const Buffer* find(std::string_view buffer) const;
  [[nodiscard]] std::int64_t scratch_row_bytes() const { return scratch_row_bytes_; }
  [[nodiscard]] std::int64_t quantized_columns() const { return quantized_columns_; }
  [[nodiscard]] Work total_work() const;

 private:
  CacheFormat cache_format_;
  std::vector<CachePart> cache_parts_;
  std::map<std::string, CacheHandle> cache_names_;
  std::vector<Buffer> buffers_;
  std::map<std::string, Work> work_;
  std::int64_t scratch_row_bytes_ = 0;
  std::int64_t quantized_columns_ = 0;
};

}  // namespace samebits
