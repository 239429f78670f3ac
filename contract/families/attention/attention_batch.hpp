#pragma once

#include <cstdint>
#include <vector>

#include "harness/spec.hpp"
#include "ops/attention/order.hpp"

namespace samebits::contract {

struct Request {
  int rows;
  int length;  // In tokens, its rows included.
};

// Requests placed in scattered pages, with FlashInfer's index arrays. Two rows of padding follow them.
class PagedBatch {
 public:
  struct Tables {
    std::vector<std::int32_t> qo_indptr{0};
    std::vector<std::int32_t> kv_indptr{0};
    std::vector<std::int32_t> kv_indices;
    std::vector<std::int32_t> kv_last_page_len;
  };

  PagedBatch(std::vector<Request> requests, int page_size);

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t pages() const { return pages_; }
  // In later draws the requests are in another order, shorter, and in other pages.
  [[nodiscard]] std::vector<Request> requests(int draw) const;
  // For each request, the slot of each token.
  [[nodiscard]] std::vector<std::vector<std::int64_t>> slots(int draw) const;
  // A window cuts requests, as chunked prefill does.
  [[nodiscard]] Tables tables(int draw, Window window) const;
  // The four arrays, under PagedAttention's names.
  [[nodiscard]] std::vector<Operand> descriptions() const;

 private:
  [[nodiscard]] std::int32_t page(int draw, std::int64_t index) const;

  std::vector<Request> requests_;
  int page_size_;
  std::int64_t rows_ = 2;
  std::int64_t pages_ = 1;
};

// For an op that weighs keys.
inline Spec as_attention(Spec spec) {
  spec.products = Products::sixteen_bit;
  spec.since = attention::kOrderSince;
  spec.had_earlier_order = true;
  return spec;
}

}  // namespace samebits::contract
