// The forward kernel: flash attention with the keys on the lanes.
//
// A task takes a band of query rows that share a key head, and walks the tiles of keys. For each
// group of rows in the band it computes scores, applies the mods, and updates a running softmax.

struct ForwardCall {
  Runtime runtime;
  Attention attention;
  View<Stored::Raw, 4> out;
  View<Real, 3> lse, row_max, row_sum;  // null to count the pairs and compute nothing
  Captures captures;
};

// Bands this tall make packing a tile cheap beside using it, and still fit in the L2 cache.
constexpr i64 kMaxBandRows = 384;
constexpr i64 kMultiplyAddsWorthAThread = 1 << 17;

// How the call is cut into tasks: bands, and each band's key tiles into `splits` shares.
struct Partition {
  i64 band_heads, band_queries, head_bands, query_bands, splits, threads;

  Partition(const Attention& call, i64 available_threads) {
    const double work = 1.0 * call.batches() * call.heads() * greater(call.queries(), kMaxDecodeRows / 2) *
                        call.keys() * (call.depth() + call.value_depth());
    threads = greater<i64>(1, lesser<double>(available_threads, work / kMultiplyAddsWorthAThread));
    const i64 wanted = threads == 1 ? 1 : 4 * threads;  // several each, as their costs differ
    const i64 key_heads = call.batches() * call.kv_heads();
    i64 rows = kMaxBandRows;
    while (rows > 48 && key_heads * ceil_div(call.group() * call.queries(), rows) < wanted) rows /= 2;
    band_queries = lesser(call.queries(), rows);
    band_heads = lesser(call.group(), rows / band_queries);
    head_bands = ceil_div(call.group(), band_heads);
    query_bands = ceil_div(call.queries(), band_queries);
    const i64 bands = key_heads * head_bands * query_bands;
    splits = greater<i64>(1, lesser(ceil_div(wanted, bands), call.keys() / (2 * kTileKeys)));
  }
  i64 band_rows() const { return band_heads * band_queries; }
};

struct Band {
  i64 batch, kv_head, first_head, heads, first_query, queries;

  // Later queries come first: under a causal mask they cost the most.
  Band(const Attention& call, const Partition& parts, i64 number) {
    first_query = (parts.query_bands - 1 - number % parts.query_bands) * parts.band_queries;
    queries = lesser(parts.band_queries, call.queries() - first_query);
    number /= parts.query_bands;
    const i64 head_in_group = number % parts.head_bands * parts.band_heads;
    heads = lesser(parts.band_heads, call.group() - head_in_group);
    number /= parts.head_bands;
    kv_head = number % call.kv_heads();
    batch = number / call.kv_heads();
    first_head = kv_head * call.group() + head_in_group;
  }
  int rows() const { return heads * queries; }
};

// The running softmax of the rows of some bands.
struct Softmax {
  Real* max;
  RealV* sum;      // of exp(score - max), still spread over the lanes
  Real* weighted;  // [row][padded value depth]

  void allocate(Arena& arena, i64 rows, i64 width) {
    arena.take(max, rows);
    arena.take(sum, rows);
    arena.take(weighted, rows * width);
  }
  Softmax from_row(i64 row, i64 width) const { return {max + row, sum + row, weighted + row * width}; }
};

// A row that has seen nothing has a max of -inf, and -inf minus -inf is NaN.
INLINE Real shift_for(Real max) { return max == -kInfinity ? 0 : max; }

class ForwardWorker {
 public:
  Softmax own;
  i64 pairs = 0;

  ForwardWorker(const ForwardCall& call, const Partition& parts, const BlockMap& map)
      : call_(call),
        in_(call.attention),
        map_(map),
        depth_(round_up(in_.depth(), kPanel)),
        width_(round_up(in_.value_depth(), kPanel)),
        visibility_(call.runtime, call.captures, map),
        arena_(call.runtime, [&](Arena& arena) {
          own.allocate(arena, parts.band_rows(), width_);
          arena.take(rows_, parts.band_rows());
          arena.take(packed_queries_, parts.band_rows() * depth_);
          arena.take(packed_keys_, kTileKeys * depth_);
          arena.take(packed_values_, kTileKeys * width_);
          arena.take(scores_, kGroupRows * kScoreStride);
        }) {}

  bool failed() const { return arena_.failed(); }

  // Attends to every `splits`-th tile: a half-filled cache is then shared out evenly.
  void attend(const Band& band, i64 split, i64 splits, const Softmax& softmax) {
    for (i64 h = 0; h < band.heads; ++h) {
      const i64 head = band.first_head + h;
      pack_rows(Rows(in_.query, band.batch, head, band.first_query, band.queries), in_.scale,
                packed_queries_ + h * band.queries * depth_);
      for (i64 q = band.first_query, r = h * band.queries; q < band.first_query + band.queries; ++q, ++r) {
        rows_[r] = {head, q, map_.states(band.batch, head, q)};
        softmax.max[r] = -kInfinity;
      }
    }
    clear(softmax.sum, band.rows());
    clear(softmax.weighted, band.rows() * width_);
    for (i64 first = split * kTileKeys; first < in_.keys(); first += splits * kTileKeys) {
      visibility_.move_to(band.batch, first, in_.keys());
      if (visibility_.may_see(rows_, band.rows())) attend_to_tile(band, softmax);
    }
  }

 private:
  void attend_to_tile(const Band& band, const Softmax& softmax) {
    const MaskedKeys& tile = visibility_.keys;
    const Rows keys(in_.key, band.batch, band.kv_head, tile.first, tile.count);
    const Rows values(in_.value, band.batch, band.kv_head, tile.first, tile.count);
    const bool decoding = in_.is_decoding();
    Right key_columns{}, value_rows{};

    for (int r = 0; r < band.rows(); r += kGroupRows) {
      const int count = lesser(kGroupRows, band.rows() - r);
      const Span span = visibility_.narrow(rows_ + r, count);
      if (span.empty()) continue;
      const i64 real_keys = lesser(span.keys(), tile.count - span.first_key());
      pairs += count * real_keys;
      if (!call_.lse.data) continue;

      if (!value_rows.data) {
        columns_.prepare(call_.captures, band.batch, tile.first);
        if (!decoding) key_columns = pack_transposed(keys, packed_keys_);
        if (decoding && kSame<Stored::Raw, Real> && values.is_plain(width_)) {
          value_rows = {reinterpret_cast<const Real*>(values.data), values.stride, kPanel};
        } else {
          value_rows = pack_panels(values, 1, packed_values_);
        }
      }
      const Real* queries = packed_queries_ + r * depth_;
      Real* scores = scores_ + span.first_key();
      if (decoding) {
        dot_products(count, {queries, depth_, kPanel}, keys, span.first_key(), span.keys(), scores_);
      } else {
        multiply(count, {queries, depth_, 1}, key_columns.from_column(span.first_key()), in_.depth(),
                 {scores, kScoreStride, span.keys(), nullptr});
      }
      Real keep[kGroupRows + kLanes] = {};
      const Softmax group = softmax.from_row(r, width_);
      if (visibility_.all_visible) modify_scores<true>(rows_ + r, count, span, group, keep);
      else modify_scores<false>(rows_ + r, count, span, group, keep);
      exponentiate(count, span, group, keep);
      multiply(count, {scores, kScoreStride, 1}, value_rows.from_step(span.first_key()), real_keys,
               {group.weighted, width_, width_, keep});
    }
  }

  // Applies the mods and raises each row's max. `keep` gets the log of the factor on its sums.
  template <bool AllVisible>
  NOINLINE void modify_scores(const QueryRow* rows, int count, Span span, const Softmax softmax, Real* keep) {
    const MaskedKeys& tile = visibility_.keys;
    for (int r = 0; r < count; ++r) {
      RealV* scores = reinterpret_cast<RealV*>(scores_ + r * kScoreStride);
      const Score::Row mod{call_.captures, columns_, tile.batch, rows[r].head, rows[r].index};
      Faults<Score::kCanFault> faults;
      RealV max[2] = {splat<RealV>(softmax.max[r]), splat<RealV>(-kInfinity)};
      for (int pair = span.first; pair < span.last; pair += 2) {
        UNROLL for (int i = 0; i < 2; ++i) {
          const int v = pair + i;
          Bool fault{};
          RealV score = mod.value(v, scores[v], fault);
          if constexpr (!AllVisible) {
            score = select(visibility_.lanes[r][v], score, splat<RealV>(-kInfinity));
            fault &= visibility_.lanes[r][v];
          }
          faults.note(fault, tile.first, v);
          scores[v] = score;
          max[i] = vector_max(score, max[i]);
        }
      }
      faults.report(call_.runtime, kScoreFault, tile.batch, rows[r].head, rows[r].index);
      const Real new_max = max_of_lanes(vector_max(max[0], max[1]));
      keep[r] = softmax.max[r] - shift_for(new_max);
      softmax.max[r] = new_max;
    }
  }

  // Turns the scores into weights, and `keep` from its log into the factor.
  NOINLINE void exponentiate(int count, Span span, const Softmax softmax, Real* keep) {
    for (int r = 0; r < count; r += kLanes) store(keep + r, softmax_exp(load(keep + r)));
    for (int r = 0; r < count; ++r) {
      RealV* scores = reinterpret_cast<RealV*>(scores_ + r * kScoreStride);
      const RealV shift = splat<RealV>(shift_for(softmax.max[r]));
      RealV sum{};
      int v = span.first;
      for (; v + 4 <= span.last; v += 4) sum += to_weights<4>(scores + v, shift);
      if (v < span.last) sum += to_weights<2>(scores + v, shift);
      softmax.sum[r] = softmax.sum[r] * keep[r] + sum;
    }
  }

  template <int Count> static INLINE RealV to_weights(RealV* scores, RealV shift) {
    RealV weights[Count];
    UNROLL for (int i = 0; i < Count; ++i) weights[i] = scores[i] - shift;
    softmax_exp(weights);
    RealV sum = scores[0] = weights[0];
    UNROLL for (int i = 1; i < Count; ++i) sum += scores[i] = weights[i];
    return sum;
  }

  const ForwardCall& call_;
  const Attention& in_;
  const BlockMap& map_;
  const i64 depth_, width_;
  Visibility visibility_;
  Score::Columns columns_;
  QueryRow* rows_;
  Real *packed_queries_, *packed_keys_, *packed_values_, *scores_;
  Arena arena_;
};

// Folds `other` into `softmax`, for the same rows over other keys.
void merge(const Softmax& softmax, const Softmax& other, int rows, i64 width) {
  for (int r = 0; r < rows; ++r) {
    const Real max = greater(softmax.max[r], other.max[r]);
    const RealV keep = softmax_exp(RealV{softmax.max[r], other.max[r]} - shift_for(max));
    softmax.max[r] = max;
    softmax.sum[r] = softmax.sum[r] * keep[0] + other.sum[r] * keep[1];
    for (i64 at = r * width; at < (r + 1) * width; at += kLanes) {
      store(softmax.weighted + at, load(softmax.weighted + at) * keep[0] + load(other.weighted + at) * keep[1]);
    }
  }
}

NOINLINE void write_results(const ForwardCall& call, const Band& band, const Softmax& softmax, i64 width) {
  if (!call.lse.data) return;
  for (int r = 0; r < band.rows(); ++r) {
    const i64 b = band.batch, h = band.first_head + r / band.queries, q = band.first_query + r % band.queries;
    const Real sum = sum_of_lanes(softmax.sum[r]);
    Real* weighted = softmax.weighted + r * width;
    if (sum == 0) clear(weighted, width);  // even if the values that it does not see are NaN
    write_row<Stored>(call.out.at(b, h, q), weighted, call.out.size[3], sum == 0 ? 0 : 1 / sum);
    *call.lse.at(b, h, q) = softmax.max[r] + libm_log(sum, sum);
    // The running max passes over NaN scores. The sum does not.
    *call.row_max.at(b, h, q) = sum != sum && softmax.max[r] != kInfinity ? sum : softmax.max[r];
    *call.row_sum.at(b, h, q) = sum;
  }
}

ENTRY_POINT(const ForwardCall& call) {
  const Attention& in = call.attention;
  const Partition parts(in, call.runtime.threads);
  const i64 bands = in.batches() * in.kv_heads() * parts.head_bands * parts.query_bands;
  const i64 width = round_up(in.value_depth(), kPanel);
  const bool split = parts.splits > 1;
  const BlockMap map(call.runtime, in);
  Softmax shares;
  const Arena arena(call.runtime, [&](Arena& a) {
    shares.allocate(a, split ? bands * parts.splits * parts.band_rows() : 0, width);
  });
  if (call.runtime.report->failure) return;
  const auto share = [&](i64 task) { return shares.from_row(task * parts.band_rows(), width); };

  Tasks tasks{bands * parts.splits};
  run_on_threads(call.runtime, lesser(parts.threads, tasks.count), [&] {
    ForwardWorker worker(call, parts, map);
    for (i64 task; !worker.failed() && tasks.take(task);) {
      const Band band(in, parts, task / parts.splits);
      worker.attend(band, task % parts.splits, parts.splits, split ? share(task) : worker.own);
      if (!split) write_results(call, band, worker.own, width);
    }
    __atomic_fetch_add(&call.runtime.report->pairs, worker.pairs, __ATOMIC_RELAXED);
  });
  if (!split || call.runtime.report->failure) return;

  for (i64 task = 0; task < tasks.count; task += parts.splits) {
    const Band band(in, parts, task / parts.splits);
    for (i64 other = 1; other < parts.splits; ++other) merge(share(task), share(task + other), band.rows(), width);
    write_results(call, band, share(task), width);
  }
}
