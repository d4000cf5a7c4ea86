// Attention through a table of pages. hlo.Paged explains the fields.
#pragma once

#include <cstdint>
#include <vector>

namespace onednn {

struct Paged {
  // Some queries of one sequence, with the heads that share one head of the keys.
  struct Tile {
    int64_t sequence, head, first, count;
  };
  // This also writes the results of the queries that are in no sequence.
  std::vector<Tile> divide() const;
  // About how many products a tile takes.
  int64_t products(const Tile& tile) const;
  void run(const Tile& tile) const;

  int64_t tokens, heads, key_heads, width, sequences, columns, pages, slots, before, after;
  // A pool's elements have this many bytes. Two are a bfloat16, and one is an index of `numbers`.
  int64_t element_bytes;
  // The distance between a key's heads, in elements.
  int64_t head_stride;
  float soft_cap;
  const float *query, *numbers;
  const int32_t *table, *lengths, *offsets;
  const char *keys, *values;
  float *output, *log_sums;
};

}  // namespace onednn
