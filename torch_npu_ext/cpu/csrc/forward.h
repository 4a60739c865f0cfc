// The forward kernel: flash attention with the keys on the lanes.
//
// A task takes a strip of query rows that share a key head, and walks the tiles of keys. For each
// group of rows in the strip it computes scores, applies the mods, and updates a running softmax.

struct ForwardCall {
  Runtime runtime;
  Attention attention;
  View<Stored::Raw, 4> out;    // null to count the pairs and compute nothing
  View<Real, 3> lse, row_max;  // These and the next are null together, if they are not wanted.
  View<Real, 3> row_sum;
  i64 most_splits;             // of the keys of one sequence, in a ragged call
  Captures captures;
};

class ForwardWorker {
 public:
  Softmax own;
  i64 pairs = 0;

  NOINLINE ForwardWorker(const ForwardCall& call, i64 most_rows, const BlockMap& map)
      : call_(call),
        in_(call.attention),
        map_(map),
        depth_(round_up(in_.depth(), kLanes)),
        width_(round_up(in_.value_depth(), kLanes)),
        query_stride_(round_up(steps_over(in_.depth()), kLanes)),
        visibility_(call.runtime, call.captures, map),
        arena_(call.runtime, [&](Arena& arena) {
          own.allocate(arena, most_rows, width_);
          arena.take(rows_, most_rows);
          arena.take(packed_queries_, most_rows * query_stride_);
          arena.take(packed_keys_, kTileKeys * query_stride_);
          arena.take(packed_values_, kTileKeys * round_up(width_, kPanel));
          const i64 decoded_rows = lesser<i64>(most_rows, kMaxDecodedGroups * kGroupRows);
          arena.take(decoded_queries_, decoded_rows * depth_);
          arena.take(decoded_scores_, decoded_rows * kScoreStride);
          arena.take(decoded_values_, decoded_rows * width_);
          arena.take(spare_, kLanes * greater(depth_, width_));
        }) {}

  bool failed() const { return arena_.failed(); }

  // Attends to every `splits`-th tile: a half-filled cache is then shared out evenly.
  NOINLINE void attend(const Strip& strip, i64 split, i64 splits, const Softmax& softmax) {
    strip_ = strip, softmax_ = softmax, sequence_ = in_.sequence(strip.batch);
    const int heads = kRagged ? strip.kv_heads : 1, pitch = strip.pitch();
    for (int h = 0; h < heads; ++h) {
      const i64 first_row = (strip.kv_head + h) * in_.group() * sequence_.queries + strip.first_row;
      map_.list_rows(strip.batch, first_row, strip.rows, rows_ + h * pitch);
    }
    for (int r = 0; r < strip.all_rows(); ++r) softmax.base[r] = -kInfinity, softmax.rows[r] = {splat<RealV>(-kInfinity), RealV{}};
    clear(started_, kMaxStripGroups);
    for (i64 first = split * kTileKeys; first < sequence_.keys; first += splits * kTileKeys) {
      if (is_interrupted(call_.runtime)) break;
      visibility_.move_to(strip.batch, sequence_, first);
      if (in_.is_decoding(sequence_)) decode_tile(first + splits * kTileKeys);
      else if (visibility_.may_see(rows_, strip.rows)) attend_to_tile(first + splits * kTileKeys);
    }
    for (int r = 0; r < strip.all_rows(); ++r) {
      if (!started_[r / kGroupRows]) clear(softmax.weighted + r * width_, width_);
    }
  }

 private:
  static constexpr int kMaxStripGroups = kMaxStripBundles * kBundleRows / kGroupRows;
  static constexpr int kMaxDecodedGroups = kMaxHeadsTogether * ((kMaxDecodeRows + kGroupRows - 1) / kGroupRows);

  NOINLINE void attend_to_tile(i64 next_tile) {
    const MaskedKeys& tile = visibility_.keys;
    const Rows<Keys> keys = key_finder_.find(in_, in_.key, sequence_, strip_.kv_head, tile, next_tile);
    const Rows<Values> values = value_finder_.find(in_, in_.value, sequence_, strip_.kv_head, tile, next_tile);
    Right key_columns{}, value_rows{};
    bool prepared = false;
    // While the products run, the next tile comes in from memory, a few rows for each group.
    i64 ahead = keys.next_tile;
    const i64 ahead_end = ahead + lesser<i64>(kTileKeys, sequence_.keys - next_tile);


    for (int r = 0; r < strip_.rows; r += kGroupRows) {
      if (r % kBundleRows == 0 && !visibility_.may_see(rows_ + r, lesser(kBundleRows, strip_.rows - r))) {
        r += kBundleRows - kGroupRows;
        continue;
      }
      const int count = lesser(kGroupRows, strip_.rows - r);
      const Span span = visibility_.narrow(rows_ + r, count);
      if (!is_computed(count, span)) continue;

      if (!prepared) {
        prepared = true;
        columns_.prepare(call_.captures, tile.batch, tile.first);
        key_columns = pack_transposed(keys, spare_, packed_keys_);
        value_rows = pack_panels(values, 1, packed_values_);
      }
      const bool is_first = !started_[r / kGroupRows];
      if (is_first) start_group(r, count);
      multiply(count, {packed_queries_ + r * query_stride_, query_stride_}, key_columns, steps_over(in_.depth()),
               {scores_, kScoreStride, span.first_column(), span.end_column(), nullptr, Real(in_.scale)});
      keys.prefetch(ahead, lesser(ahead + kGroupRows, ahead_end));
      const Real* keep = weigh<!IN_PAIRS>(r, count, span, scores_);
      values.prefetch(ahead, lesser(ahead + kGroupRows, ahead_end));
      weights_.multiply_by(scores_, count, value_rows, span,
                           {softmax_.weighted + r * width_, width_, 0, width_, is_first ? nullptr : keep}, spare_);
      ahead += kGroupRows;
    }
  }

  // Each product runs over all the strip's heads at once, so that memory is read in its own order.
  NOINLINE void decode_tile(i64 next_tile) {
    DecodedGroup groups[kMaxDecodedGroups];
    int count = 0;
    const auto narrow = [&](int r, int rows) { return visibility_.may_see(rows_ + r, rows) ? visibility_.narrow(rows_ + r, rows) : Span{}; };
    for (int h = 0; h < strip_.kv_heads; ++h) {
      for (int r = h * strip_.pitch(), end = r + strip_.rows; r < end; r += kGroupRows) {
        const int rows = lesser(kGroupRows, end - r);
        const Span span = narrow(r, rows);
        if (!is_computed(rows, span)) continue;
        groups[count++] = {r, rows, h, span};
        if (!started_[r / kGroupRows]) start_group(r, rows), clear(softmax_.weighted + r * width_, rows * width_);
      }
    }
    if (!count) return;
    const MaskedKeys& tile = visibility_.keys;
    columns_.prepare(call_.captures, tile.batch, tile.first);
    const Rows<Keys> keys = key_finder_.find(in_, in_.key, sequence_, strip_.kv_head, tile, next_tile);
    dot_products(groups, count, {decoded_queries_, depth_}, keys, in_.key.stride[1], spare_, decoded_scores_);

    Real keep[kMaxDecodedGroups][kGroupRows];
    for (int g = 0; g < count; ++g) {
      const auto [r, rows, head, span] = groups[g];
      narrow(r, rows);  // It keeps what is seen for only one group at a time.
      __builtin_memcpy(keep[g], weigh<true>(r, rows, span, decoded_scores_ + r * kScoreStride), sizeof keep[g]);
    }

    const Rows<Values> values = value_finder_.find(in_, in_.value, sequence_, strip_.kv_head, tile, next_tile);
    weigh_values(groups, count, decoded_scores_, values, in_.value.stride[1], spare_, decoded_values_, width_);
    for (int g = 0; g < count; ++g) {
      for (i64 r = 0, at = groups[g].first_row * width_; r < groups[g].rows; ++r) {
        for (const i64 end = at + width_; at < end; at += kLanes) {
          store(softmax_.weighted + at, load(softmax_.weighted + at) * keep[g][r] + load(decoded_values_ + at));
        }
      }
    }
  }

  // Counts the pairs too, which may be all that the call wants.
  INLINE bool is_computed(int rows, Span span) {
    if (span.empty()) return false;
    pairs += rows * (lesser(span.end_column(), visibility_.keys.count) - span.first_column());
    return call_.out.data || call_.lse.data;  // Values of depth 0 leave `out` without an address.
  }

  // Queries are packed when first needed, so that they can be fetched during the group before.
  NOINLINE void start_group(int first_row, int count) {
    started_[first_row / kGroupRows] = true;
    for (int r = first_row, end = first_row + count; r < end;) {
      const Rows<Stored> run(in_.query, strip_.batch, rows_[r].head, sequence_.first_query + rows_[r].index,
                     lesser<i64>(rows_[r].run, end - r));
      if (in_.is_decoding(sequence_)) copy_rows(run, in_.scale, decoded_queries_ + r * depth_);
      else pack_left(run, in_.scale, packed_queries_ + r * query_stride_);
      run.prefetch(kGroupRows, kGroupRows + run.count);
      r += run.count;
    }
  }

  // Applies the mods to a group's scores, and makes them its weights: in their place if `InPlace`, and
  // else in `weights_`. Returns the factor on each row's earlier sums.
  template <bool InPlace> NOINLINE const Real* weigh(int first_row, int count, Span span, Real* scores) {
    if constexpr (!Score::kIsAbsent) modify_scores(rows_ + first_row, count, span, scores);
    if (!visibility_.fringe.empty()) hide_fringe(count, scores);
    const Softmax group = softmax_.from_row(first_row, width_);
    Bool outgrown{};
    if (count == kGroupRows) outgrown = raise_maxima<kGroupRows>(scores, span, group.base, group.rows);
    else for (int r = 0; r < count; ++r) outgrown |= raise_maxima<1>(scores + r * kScoreStride, span, group.base + r, group.rows + r);
    const bool shrinks = any(outgrown) && raise_bases(count, group, keep_);

    RowDropout dropouts[kGroupRows];
    for (int r = 0; kDrops && r < count; ++r) {
      dropouts[r] = {in_.dropout, visibility_.keys.batch, rows_[first_row + r].head, rows_[first_row + r].index};
    }
    int top = 0;
    const auto put = [&](int r, i64 key, RealV weights) __attribute__((always_inline)) {
      if constexpr (kDrops) weights *= dropouts[top + r].factors(visibility_.keys.first + key);
      if constexpr (InPlace) store(scores + (top + r) * kScoreStride + key, weights);
      else weights_.put(scores, top + r, key, weights);
    };
    for (; kRowsTogether > 1 && top + kRowsTogether <= count; top += kRowsTogether) {
      exponentiate<kRowsTogether>(scores + top * kScoreStride, span, group.base + top, group.rows + top, put);
    }
    for (; top < count; ++top) exponentiate<1>(scores + top * kScoreStride, span, group.base + top, group.rows + top, put);
    return shrinks ? keep_ : kKeepAll;
  }

  NOINLINE void modify_scores(const QueryRow* rows, int count, Span span, Real* all_scores) {
    const MaskedKeys& tile = visibility_.keys;
    for (int r = 0; r < count; ++r) {
      RealV* scores = reinterpret_cast<RealV*>(all_scores + r * kScoreStride);
      Faults<Score::kCanFault> faults(faults_);
      const Score::Row mod{call_.captures, columns_, tile.batch, rows[r].head, rows[r].index};
      for (i64 v = span.first_vector(), end = span.end_vector(); v < end; ++v) {
        Bool fault{};
        scores[v] = mod.value(v, scores[v], fault);
        faults.note(fault, v);
      }
      faults.report(call_.runtime, kScoreFault, tile.batch, rows[r].head, rows[r].index, tile.first, visibility_.seen[r]);
    }
  }

  INLINE void hide_fringe(int count, Real* scores) {
    const Span fringe = visibility_.fringe;
    for (int key = fringe.first_column(); key < fringe.end; key += kLanes) {
      for (int r = 0; r < count; ++r) {
        Real* at = scores + r * kScoreStride + key;
        store(at, select(lanes_in(visibility_.seen[r], u32(key) / kLanes), load(at), splat<RealV>(-kInfinity)));
      }
    }
  }

  const ForwardCall& call_;
  const Attention& in_;
  const BlockMap& map_;
  const i64 depth_, width_, query_stride_;
  Strip strip_;
  Sequence sequence_;
  TileFinder<Keys> key_finder_;
  TileFinder<Values> value_finder_;
  Softmax softmax_;
  Visibility visibility_;
  Score::Columns columns_;
  Bool faults_[kTileVectors];
  bool started_[kMaxStripGroups];
  alignas(64) Real scores_[kGroupRows * kScoreStride];
  WeightRows weights_;
  Real keep_[kGroupRows + kLanes] = {};
  QueryRow* rows_;
  Operand *packed_queries_, *packed_keys_, *packed_values_;
  Real *decoded_queries_, *decoded_scores_, *decoded_values_;
  Stored::Raw* spare_;
  Arena arena_;
};

NOINLINE void write_head(const ForwardCall& call, const Strip& strip, const Softmax& softmax, i64 width) {
  if (!call.out.data && !call.lse.data) return;
  const Sequence sequence = call.attention.sequence(strip.batch);
  const i64 b = strip.batch, queries = sequence.queries, first = sequence.first_query;
  i64 h = strip.kv_head * call.attention.group() + strip.first_row / queries, q = first + strip.first_row % queries;
  for (int r = 0; r < strip.rows; ++r, ++q) {
    if (q == first + queries) ++h, q = first;
    const Real sum = sum_of_lanes(softmax.rows[r].sum);
    Real* weighted = softmax.weighted + r * width;
    if (sum == 0) clear(weighted, width);  // even if the values that it does not see are NaN
    write_row<Stored>(call.out.at(b, h, q), weighted, call.out.size[3], sum == 0 ? 0 : 1 / sum);
    if (!call.lse.data) continue;
    const Real max = max_of_lanes(softmax.rows[r].max);
    const Real below_max = sum * softmax_exp(splat<RealV>(softmax.base[r] - shift_for(max)))[0];
    *call.row_sum.at(b, h, q) = below_max;
    *call.lse.at(b, h, q) = max + libm_log(below_max, below_max);
    // The running max passes over NaN scores. The sum does not.
    *call.row_max.at(b, h, q) = sum != sum && max != kInfinity ? sum : max;
  }
}

INLINE void write_results(const ForwardCall& call, Strip strip, const Softmax& softmax, i64 width) {
  for (int h = 0; h < strip.kv_heads; ++h, ++strip.kv_head) write_head(call, strip, softmax.from_row(h * strip.pitch(), width), width);
}

ENTRY_POINT(const ForwardCall& call) {
  const Attention& in = call.attention;
  Partition parts(call.runtime, in, call.most_splits);
  const i64 width = round_up(in.value_depth(), kLanes), share_rows = parts.most_split_rows();
  const BlockMap map(call.runtime, in);
  Softmax shares;
  const Arena arena(call.runtime, [&](Arena& a) { shares.allocate(a, parts.split_tasks() * share_rows, width); });
  if (call.runtime.report->failure) return;
  const auto share = [&](i64 number) { return shares.from_row(number * share_rows, width); };

  run_on_threads(call.runtime, parts.threads, [&] {
    ForwardWorker worker(call, parts.most_rows(), map);
    for (i64 number; !worker.failed() && !is_interrupted(call.runtime) && parts.take(number);) {
      const Task task = parts.task(number);
      worker.attend(task.strip, task.split, task.splits, task.splits > 1 ? share(number) : worker.own);
      if (task.splits == 1) write_results(call, task.strip, worker.own, width);
    }
    __atomic_fetch_add(&call.runtime.report->pairs, worker.pairs, __ATOMIC_RELAXED);
  });
  if (call.runtime.report->failure || is_interrupted(call.runtime)) return;

  for (i64 number = 0; number < parts.split_tasks();) {
    const Task task = parts.task(number);
    for (i64 other = 1; other < task.splits; ++other) merge(share(number), share(number + other), task.strip.all_rows(), width);
    write_results(call, task.strip, share(number), width);
    number += task.splits;
  }
}
