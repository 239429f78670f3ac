#include "families/attention/attention_batch.hpp"

#include <algorithm>

#include "core/portable.hpp"

namespace samebits::contract {
namespace {

constexpr int kPageStride = 7;  // A prime, which does not divide the count of pages.

}  // namespace

PagedBatch::PagedBatch(std::vector<Request> requests, int page_size)
    : requests_(std::move(requests)), page_size_(page_size) {
  for (const Request& request : requests_) {
    rows_ += request.rows;
    pages_ += ceil_div(request.length, page_size);
  }
  if (pages_ % kPageStride == 0) ++pages_;
}

std::int32_t PagedBatch::page(int draw, std::int64_t index) const {
  return static_cast<std::int32_t>((index * kPageStride + draw + 1) % pages_);
}

std::vector<Request> PagedBatch::requests(int draw) const {
  std::vector<Request> changed = requests_;
  if (draw == 0) return changed;
  std::ranges::reverse(changed);
  for (Request& request : changed) request.length = std::max(request.rows, ceil_div(request.length * 2, 3));
  return changed;
}

std::vector<std::vector<std::int64_t>> PagedBatch::slots(int draw) const {
  std::vector<std::vector<std::int64_t>> all;
  std::int64_t first_page = 0;
  for (const Request& request : requests(draw)) {
    std::vector<std::int64_t>& own = all.emplace_back(request.length);
    for (int token = 0; token < request.length; ++token) {
      own[token] =
          std::int64_t{page(draw, first_page + token / page_size_)} * page_size_ + token % page_size_;
    }
    first_page += ceil_div(request.length, page_size_);
  }
  return all;
}

PagedBatch::Tables PagedBatch::tables(int draw, Window window) const {
  Tables result;
  std::int64_t end_row = 0;
  std::int64_t first_page = 0;
  for (const Request& request : requests(draw)) {
    end_row += request.rows;
    const std::int64_t end = std::min(end_row, window.first + window.count);
    const bool is_idle_inside = request.rows == 0 && end == end_row && end >= window.first;
    if (end > std::max(end_row - request.rows, window.first) || is_idle_inside) {
      const std::int64_t length = request.length - (end_row - end);
      for (std::int64_t i = 0; i < ceil_div(length, page_size_); ++i)
        result.kv_indices.push_back(page(draw, first_page + i));
      result.qo_indptr.push_back(static_cast<std::int32_t>(end - window.first));
      result.kv_indptr.push_back(static_cast<std::int32_t>(result.kv_indices.size()));
      result.kv_last_page_len.push_back(static_cast<std::int32_t>((length - 1) % page_size_ + 1));
    }
    first_page += ceil_div(request.length, page_size_);
  }
  result.kv_indices.resize(pages_, -1);  // A graph needs one shape for every draw.
  return result;
}

std::vector<Operand> PagedBatch::descriptions() const {
  const auto table = [this](std::vector<std::int32_t> Tables::*member) {
    return [batch = *this, member](int draw, Window window) { return batch.tables(draw, window).*member; };
  };
  const std::int64_t count = std::ssize(requests_);
  return {description("qo_indptr", count + 1, table(&Tables::qo_indptr)),
          description("kv_indptr", count + 1, table(&Tables::kv_indptr)),
          description("kv_indices", pages_, table(&Tables::kv_indices)),
          description("kv_last_page_len", count, table(&Tables::kv_last_page_len))};
}

}  // namespace samebits::contract
