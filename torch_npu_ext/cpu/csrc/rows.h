// Reading rows of q, k, v or a gradient.

constexpr int kCacheLineBytes = 64;
enum CacheLevel { kToL2 = 2, kToL1 = 3 };

// Never faults, wherever it points.
template <CacheLevel Level, class T> INLINE void prefetch(const T* first, i64 count) {
  for (i64 at = 0; at < count; at += kCacheLineBytes / sizeof(T)) __builtin_prefetch(first + at, 0, Level);
}

// Rows, where they lie in their tensor.
template <class Format> struct Rows {
  using Raw = typename Format::Raw;
  const Raw* data;
  i64 count, stride, depth, depth_stride;
  // For rows in pages: where each lies, and whether a page can end inside a RowBlock.
  const i64* offsets = nullptr;
  bool has_seams = false;
  i64 next_tile = kTileKeys;  // the number of the first row that the task reads after these

  Rows(const View<const Raw, 4>& tensor, i64 batch, i64 head, i64 first, i64 rows)
      : data(tensor.at(batch, head, first)),
        count(rows),
        stride(tensor.stride[2]),
        depth(tensor.size[3]),
        depth_stride(tensor.stride[3]) {}

  INLINE const Raw* row(i64 number) const {
    return data + (kRagged && offsets ? offsets[number] : number * stride);
  }

  // Starts to fetch the rows from `first` up to `end`, which may lie past `count`. Ask for a few
  // at a time: once the requests outnumber the core's slots for them, it stalls.
  NOINLINE void prefetch(i64 first, i64 end) const {
    for (i64 number = first; number < end; ++number) ::prefetch<kToL2>(row(number), depth);
    asm volatile("");  // or gcc finds that the function has no effect, and drops its calls
  }
};

// kLanes rows as whole vectors. If their tensor does not hold them so, they are copied to `spare`,
// with zeros for the rows before `begin` and from `end` on, and beyond the depth.
template <class Format> class RowBlock {
 public:
  using Raw = typename Format::Raw;

  INLINE RowBlock(const Rows<Format>& rows, i64 first, i64 begin, i64 end, void* spare)
      : data_(rows.row(first)), stride_(rows.stride) {
    const bool is_whole = first >= begin && first + kLanes <= end && !(kRagged && rows.has_seams);
    if (!is_whole || rows.depth_stride != 1 || rows.depth % kLanes) {
      Raw* const copy = static_cast<Raw*>(spare);
      data_ = copy, stride_ = copy_padded(rows, first, begin, end, copy);
    }
  }

  INLINE const Raw* row(int number) const { return data_ + number * stride_; }
  INLINE RealV read(int number, i64 d) const { return read_vector<Format>(row(number) + d); }

 private:
  static NOINLINE i64 copy_padded(const Rows<Format>& rows, i64 first, i64 begin, i64 end, Raw* to) {
    const i64 stride = round_up(rows.depth, kLanes);
    clear(to, kLanes * stride);
    for (i64 row = first; row < lesser(first + kLanes, end); ++row, to += stride) {
      if (row < begin) continue;
      const Raw* from = rows.row(row);
      if (rows.depth_stride == 1) __builtin_memcpy(to, from, rows.depth * sizeof *to);
      else for (i64 d = 0; d < rows.depth; ++d) to[d] = from[d * rows.depth_stride];
    }
    return stride;
  }

  const Raw* data_;
  i64 stride_;
};

// Writes rows times `factor`, padded with zeros to whole vectors, `step` apart in panels of kPanel columns.
template <class Format>
static NOINLINE void pack(const Rows<Format> rows, Real factor, Real* to, i64 step, i64 panel_stride) {
  const i64 whole_panels = rows.depth_stride == 1 ? rows.depth & -kPanel : 0;
  const i64 whole_vectors = rows.depth_stride == 1 ? rows.depth & -kLanes : 0;
  for (i64 row = 0; row < rows.count; ++row) {
    const auto* from = rows.row(row);
    Real* panel = to + row * step;
    for (i64 d = 0; d < whole_panels; d += kPanel, panel += panel_stride) {
      UNROLL for (int v = 0; v < kPanel; v += kLanes) store(panel + v, read_vector<Format>(from + d + v) * factor);
    }
    for (i64 d = whole_panels; d < whole_vectors; d += kLanes) {
      store(panel + (d - whole_panels), read_vector<Format>(from + d) * factor);
    }
    for (u64 d = whole_vectors; d < rows.depth; d += kLanes) {
      const RealV rest = read_strided<Format>(from + d * rows.depth_stride, rows.depth_stride, rows.depth - d);
      store(to + row * step + d / kPanel * panel_stride + d % kPanel, rest * factor);
    }
  }
}

template <class Format> INLINE RowsOf<Real> copy_rows(const Rows<Format>& rows, Real factor, Real* to) {
  const i64 stride = round_up(rows.depth, kLanes);
  pack(rows, factor, to, stride, kPanel);
  return {to, stride};
}
