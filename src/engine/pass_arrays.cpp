#include "engine/pass_arrays.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/portable.hpp"

namespace samebits {
namespace {

// The block is i32, and holds other types too.
template <class T>
void put(const TensorView& array, std::int64_t index, T value) {
  std::memcpy(array.as<std::byte>() + index * sizeof(T), &value, sizeof(T));
}

void put_index(const TensorView& array, std::int64_t index, std::int64_t value) {
  put(array, index, static_cast<std::int32_t>(value));
}

}  // namespace

PassShape PassShape::of(const Pass& pass) {
  PassShape shape{.pieces = std::ssize(pass.pieces)};
  for (const Piece& piece : pass.pieces) {
    shape.rows += std::ssize(piece.tokens);
    shape.outputs += std::ssize(piece.outputs);
    shape.context = std::max(shape.context, piece.end());
  }
  shape.gathers = shape.outputs < shape.rows;
  return shape;
}

PassArrays::PassArrays(const TensorView& block, const PassShape& shape) {
  std::int64_t words = 0;
  const auto next = [&](std::int64_t count, DType dtype = DType::i32) {
    const auto size = static_cast<std::int64_t>(size_of(dtype) / sizeof(std::int32_t));
    return TensorView::packed(block.as<std::int32_t>() + std::exchange(words, words + count * size), dtype,
                              {count}, block.device);
  };
  sample.seeds = next(shape.outputs, DType::i64);  // First, for its alignment.
  sample.temperatures = next(shape.outputs, DType::f32);
  sample.top_k = next(shape.outputs);
  sample.top_p = next(shape.outputs, DType::f32);
  sample.positions = next(shape.outputs);
  sample.scored = next(shape.outputs);
  output_rows = next(shape.outputs);
  batch.ids = next(shape.rows);
  batch.positions = next(shape.rows);
  batch.slots = next(shape.rows);
  batch.requests = next(shape.rows);
  batch.states = next(shape.pieces);
  batch.settled_before = next(shape.pieces);
  batch.settled_after = next(shape.pieces);
  batch.qo_indptr = next(shape.pieces + 1);
  batch.kv_indptr = next(shape.pieces + 1);
  batch.kv_last_page_len = next(shape.pieces);
  batch.kv_indices = block.slice(0, words, block.elements() - words);
  batch.max_kv_length = shape.context;
}

std::int64_t PassArrays::write(const Pass& pass, std::int64_t page_size) const {
  // With every bit set, a row is padding and an output is greedy.
  const std::int64_t words = batch.kv_indices.as<std::int32_t>() - sample.seeds.as<std::int32_t>();
  std::memset(sample.seeds.data, 0xFF, words * sizeof(std::int32_t));

  std::int64_t row = 0;
  std::int64_t output = 0;
  std::int64_t listed = 0;
  std::int64_t index = 0;
  for (const Piece& piece : pass.pieces) {
    put_index(batch.qo_indptr, index, row);
    put_index(batch.kv_indptr, index, listed);
    const std::int64_t pages = ceil_div(piece.end(), page_size);
    put(batch.states, index, piece.state);
    put_index(batch.settled_before, index, piece.settled_before);
    put_index(batch.settled_after, index, piece.settled_after);
    put_index(batch.kv_last_page_len, index, piece.end() - (pages - 1) * page_size);
    std::copy_n(piece.pages.begin(), pages,
                batch.kv_indices.as<Page>() + std::exchange(listed, listed + pages));

    const std::int64_t first_output = piece.end() - std::ssize(piece.outputs);
    for (std::int64_t position = piece.position; position < piece.end(); ++position, ++row) {
      put(batch.ids, row, piece.tokens[position - piece.position]);
      put_index(batch.requests, row, index);
      put_index(batch.positions, row, position);
      put_index(batch.slots, row, piece.pages[position / page_size] * page_size + position % page_size);
      if (position < first_output) continue;
      put(sample.seeds, output, piece.sampling.seed);
      put(sample.temperatures, output, piece.sampling.temperature);
      put(sample.top_k, output, piece.sampling.top_k);
      put(sample.top_p, output, piece.sampling.top_p);
      put_index(sample.positions, output, position + 1);
      put(*sample.scored, output, piece.outputs[position - first_output]);
      put_index(output_rows, output++, row);
    }
    ++index;
  }
  for (; index < batch.qo_indptr.elements(); ++index) {
    put_index(batch.qo_indptr, index, row);
    put_index(batch.kv_indptr, index, listed);
  }
  return words + listed;
}

}  // namespace samebits
