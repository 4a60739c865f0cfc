// Finds a tile of keys or of values, which lies in one piece or in the pages of a cache.

template <class Format> class TileFinder {
 public:
  using Tensor = View<const typename Format::Raw, 4>;

  // In pages, the rows from kTileKeys on are those of the tile at `next`, so that they can be
  // fetched early. A row past the end of the sequence stands for its last one.
  INLINE Rows<Format> find(const Attention& in, const Tensor& tensor, const Sequence& sequence,
                   i64 head, const MaskedKeys& tile, i64 next) {
    if (!kRagged || !in.pages.data) {
      Rows<Format> rows(tensor, tile.batch, head, sequence.first_key + tile.first, tile.count);
      rows.next_tile = next - tile.first;
      return rows;
    }
    list(in.pages, tensor, tile.batch, tile.first, sequence.keys, offsets_);
    list(in.pages, tensor, tile.batch, next, sequence.keys, offsets_ + kTileKeys);
    Rows<Format> rows(tensor, 0, head, 0, tile.count);
    rows.offsets = offsets_, rows.has_seams = tensor.size[2] % kLanes;
    return rows;
  }

 private:
  static NOINLINE void list(const View<const i32, 2>& pages, const Tensor& tensor, i64 batch,
                            i64 first, i64 end, i64* offsets) {
    const i64 page_size = tensor.size[2], stride = tensor.stride[2];
    i64 key = lesser(first, end - 1), done = 0;
    for (i64 column = key / page_size, row = key % page_size; done < kTileKeys && key < end; ++column, row = 0) {
      const i64 page = pages.data[batch * pages.stride[0] + column * pages.stride[1]] * tensor.stride[0];
      const i64 run = lesser(lesser(page_size - row, end - key), kTileKeys - done);
      for (i64 r = 0; r < run; ++r) offsets[done + r] = page + (row + r) * stride;
      done += run, key += run;
    }
    for (; done < kTileKeys; ++done) offsets[done] = offsets[done - 1];
  }

  i64 offsets_[kRagged ? 2 * kTileKeys : 1];
};
