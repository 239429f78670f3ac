#include "formats/ngram_table.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "core/check.hpp"
#include "formats/trellis_table.hpp"

namespace samebits {
namespace {

// Matrices that are stacked in order.
using Shards = std::vector<StoredTensor>;

std::string shard_name(const std::string& table, std::size_t index, std::string_view kind) {
  return fmt::format("{}.shard_{}.{}", table, index, kind);
}

std::int64_t rows_of(const Shards& shards) {
  std::int64_t rows = 0;
  for (const StoredTensor& shard : shards) rows += shard.shape()[0];
  return rows;
}

bool same_rows(const Shards& whole, const StoredTensor& part, std::int64_t first, DType dtype) {
  std::int64_t start = 0;
  return std::ranges::all_of(whole, [&](const StoredTensor& shard) {
    const std::int64_t own = std::exchange(start, start + shard.shape()[0]);
    const std::int64_t from = std::max(own, first);
    const std::int64_t count = std::min(start, first + part.shape()[0]) - from;
    return count <= 0 ||
           same_values(shard.slice(0, from - own, count), part.slice(0, from - first, count), dtype);
  });
}

[[noreturn]] void refuse_change(const std::string& name) {
  refuse("tensor {} belongs to an n-gram table, which cannot be changed in place", name);
}

// Its tensor must equal these shards, stacked.
Slot unchanging(const Shards& shards, const Dims& shape) {
  return [shards, shape](Update& update, const std::string& name) {
    if (update.tensors().at(name).shape() != shape) refuse_change(name);
    const StoredTensor given = update.take(name, shape).reshape({rows_of(shards), shards.front().shape()[1]});
    if (!same_rows(shards, given, 0, update.dtype())) refuse_change(name);
  };
}

// For the shards of a table that was stored whole. They must all come, since one alone has no known place.
Slot unchanging_in_shards(const StoredTensor& whole, std::string_view kind) {
  return [whole, kind](Update& update, const std::string& name) {
    const std::string table = name.substr(0, name.rfind(".shard_"));
    std::int64_t first = 0;
    for (std::size_t index = 0; first < whole.shape()[0]; ++index) {
      const auto found = update.tensors().find(shard_name(table, index, kind));
      if (found == update.tensors().end() || found->second.shape().rank() != 2) refuse_change(name);
      const StoredTensor& shard = update.take(found->first, {found->second.shape()[0], whole.shape()[1]});
      if (shard.shape()[0] > whole.shape()[0] - first || !same_rows({whole}, shard, first, update.dtype()))
        refuse_change(found->first);
      first += shard.shape()[0];
    }
  };
}

class TableReader {
 public:
  TableReader(CheckpointReader& checkpoint, Slots& slots, const NgramTableSpec& spec)
      : checkpoint_(checkpoint), slots_(slots), spec_(spec), table_(spec.module + ".ngram_embedding") {}

  NgramLookup read() {
    const std::array scheme_names{spec_.module + ".layer_multipliers", spec_.module + ".ngram_heads_offsets",
                                  spec_.module + ".ngram_heads_vocab_sizes"};
    if (const auto coded = shard_names("trellis"); !coded.empty()) {
      for (const std::string& name : scheme_names) {  // It has its own.
        checkpoint_.skip(name);
        slots_.add_unused(name);
      }
      return read_trellis(coded);
    }
    const std::vector<std::string> names = shard_names("weight");
    if (names.empty()) refuse("the checkpoint has no tensor {}.shard_0.weight", table_);
    const Shards shards = take_shards(names, "weight", spec_.width,
                                      std::array{DType::f32, DType::bf16, DType::f16, DType::e4m3});
    const NgramScheme scheme = take_scheme(scheme_names);
    if (shards.front().dtype() != DType::e4m3) return lookup_in<NgramTable>(scheme, shards);
    const std::string name = table_ + ".weight_scale";
    const Tensor scale =
        take(name, checkpoint_.peek(name).shape().rank() == 0 ? Dims{} : Dims{1}, kFloatTypes).read();
    return lookup_in<NgramTable>(scheme, shards, scale.view().reshape({1}));
  }

 private:
  // The tensors shard_N.`kind` in numeric order, or else the one `kind`.
  [[nodiscard]] std::vector<std::string> shard_names(std::string_view kind) const {
    std::vector<std::string> names;
    // They are counted, so that a gap is refused by the name that it lacks.
    for (const std::string& name : checkpoint_.untaken(table_ + ".shard_")) {
      if (name.ends_with(kind)) names.push_back(shard_name(table_, names.size(), kind));
    }
    if (const std::string whole = fmt::format("{}.{}", table_, kind);
        names.empty() && checkpoint_.holds(whole))
      names.push_back(whole);
    return names;
  }

  StoredTensor take(const std::string& name, const Dims& shape, std::span<const DType> dtypes) {
    const StoredTensor& tensor = checkpoint_.take(name, shape, dtypes);
    slots_.add(name, unchanging({shape.rank() == 2 ? tensor : tensor.reshape({1, shape.product()})}, shape));
    return tensor;
  }

  // transformers joins the shards as it loads them, and cuts the table as it saves it.
  Shards take_shards(const std::vector<std::string>& names, std::string_view kind, std::int64_t columns,
                     std::span<const DType> dtypes) {
    const DType first_dtype = checkpoint_.peek(names.front()).dtype();
    Shards shards;
    for (const std::string& name : names) {
      const Dims shape = checkpoint_.peek(name).shape();
      shards.push_back(take(name, {shape.rank() > 0 ? shape[0] : 1, columns}, dtypes));
      dtypes = {&first_dtype, 1};
    }
    slots_.add(fmt::format("{}.{}", table_, kind), unchanging(shards, {rows_of(shards), columns}));
    slots_.add(shard_name(table_, 0, kind), unchanging_in_shards(shards.front(), kind));
    return shards;
  }

  // The names are those of the multipliers, offsets and sizes.
  NgramScheme take_scheme(const std::array<std::string, 3>& names) {
    const std::array i64{DType::i64};
    const Tensor multipliers = take(names[0], {spec_.tokens}, i64).read();
    const Tensor offsets = take(names[1], {spec_.heads}, i64).read();
    const Tensor sizes = take(names[2], {spec_.heads}, i64).read();
    return NgramScheme::read(multipliers, offsets, sizes, spec_.end_token);
  }

  NgramLookup read_trellis(const std::vector<std::string>& names) {
    constexpr std::int64_t kMostBits = 8;
    const std::int64_t width = spec_.width;
    const Dims shape = checkpoint_.peek(names.front()).shape();
    const std::int64_t bits = shape.rank() == 2 && shape[1] <= width ? (shape[1] - 1) * 16 / width : 0;
    if (width % 16 != 0 || bits < 1 || bits > kMostBits) {
      refuse(
          "tensor {} has shape {}, but a row must be a scale and {} codes of 1 to {} bits, in whole groups "
          "of 16",
          names.front(), to_string(shape), width, kMostBits);
    }
    const Shards shards =
        take_shards(names, "trellis", TrellisTable::row_words(width, bits), std::array{DType::i16});
    const NgramScheme scheme =
        take_scheme({table_ + ".layer_multipliers", table_ + ".head_offsets", table_ + ".head_vocab_sizes"});
    return lookup_in<TrellisTable>(
        scheme, shards, take(table_ + ".head_bias", {spec_.heads, width}, kFloatTypes).read_as(DType::f32));
  }

  template <class Table, class... More>
  NgramLookup lookup_in(const NgramScheme& scheme, const Shards& shards, More&&... more) const {
    std::vector<std::int64_t> ends;
    std::set<const File*> files;  // The shards keep them open.
    for (const StoredTensor& shard : shards) {
      ends.push_back((ends.empty() ? 0 : ends.back()) + shard.shape()[0]);
      if (shard.file() != nullptr && files.insert(shard.file()).second) shard.file()->expect_random_reads();
    }
    const auto read_row = [shards, ends](std::int64_t row, std::byte* out) {
      const auto index = std::ranges::upper_bound(ends, row) - ends.begin();
      shards[index].read_row_unchecked(row - ends[index] + shards[index].shape()[0], out);
    };
    const NgramTable::Rows rows{shards.front().dtype(), ends.back(), shards.front().shape()[1], read_row};
    try {
      return [table = std::make_shared<const Table>(scheme, rows, std::forward<More>(more)...), files](
                 const TensorView& contexts, const TensorView& out) {
        table->look_up(contexts, out);
        for (const File* file : files) file->refuse_changed();
      };
    } catch (const InvalidArgument& problem) {
      refuse("{}: {}", table_, problem.what());
    }
  }

  CheckpointReader& checkpoint_;
  Slots& slots_;
  const NgramTableSpec& spec_;
  std::string table_;
};

}  // namespace

NgramLookup open_ngram_table(CheckpointReader& checkpoint, Slots& slots, const NgramTableSpec& spec) {
  return TableReader(checkpoint, slots, spec).read();
}

}  // namespace samebits
