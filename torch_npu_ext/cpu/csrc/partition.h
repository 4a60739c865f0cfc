// How the forward kernel cuts a call into tasks.
//
// The query rows that share a key head are numbered head by head. A task takes a strip of them,
// and all their tiles of keys or, if the strips are too few for the threads, a share of the tiles.

// A strip is a whole number of bundles, for each of which the mask is asked for a verdict.
constexpr int kBundleRows = 48;
// A strip packs each tile of keys once. At this height that is cheap beside using the tile.
constexpr i64 kMaxStripBundles = 16;
constexpr i64 kMultiplyAddsWorthAThread = 1 << 17;
// In decoding, a strip may span this many key heads.
constexpr i64 kMaxHeadsTogether = kRagged ? 16 : 1;

struct Strip {
  i64 batch, kv_head, first_row;
  int rows;
  // The same rows of so many key heads. In a softmax, each head's begin `pitch` after the last.
  int kv_heads = 1;

  int pitch() const { return round_up(rows, kGroupRows); }
  int all_rows() const { return (kv_heads - 1) * pitch() + rows; }
};

// It takes every `splits`-th tile. The tasks that share a strip have the first and adjacent numbers.
struct Task {
  Strip strip;
  i64 split, splits;
};

INLINE i64 threads_worth_using(const Attention& call, double pairs, i64 available) {
  return greater<i64>(1, lesser<double>(available, pairs * (call.depth() + call.value_depth()) / kMultiplyAddsWorthAThread));
}
