// The backward kernel. It recomputes the weights, one tile of keys at a time.
//
// Nothing is added atomically, so the results are the same from run to run. A job owns the
// gradients of its keys and values. Those of the queries have one copy for each split of a head's
// keys, and those of captured tensors one for each task. The copies are summed in order.

constexpr int kStripGroups = 16 * kPerStep, kStripRows = kStripGroups * kGroupRows;

class BackwardWorker {
 public:
  BackwardWorker(const BackwardCall& call, const BlockMap& map)
      : call_(call),
        in_(call.attention),
        map_(map),
        depth_(round_up(in_.depth(), kLanes)),
        width_(round_up(in_.value_depth(), kLanes)),
        query_stride_(round_up(steps_over(in_.depth()), kLanes)),
        grad_out_stride_(round_up(steps_over(in_.value_depth()), kLanes)),
        visibility_(call.runtime, call.captures, map),
        arena_(call.runtime, [&](Arena& arena) {
          arena.take(packed_key_columns_, kTileKeys * query_stride_);
          arena.take(packed_key_rows_, kTileKeys * round_up(depth_, kPanel));
          arena.take(packed_value_columns_, kTileKeys * grad_out_stride_);
          arena.take(packed_queries_, kStripRows * query_stride_);
          arena.take(packed_grad_out_, kStripRows * grad_out_stride_);
          arena.take(decoded_queries_, kGroupRows * depth_);
          arena.take(repacked_, IN_PAIRS * kStripRows / 2 * greater(depth_, width_));
          arena.take(weights_.steps, kStripRows / kPerStep * kScoreStride);
          arena.take(grad_scores_.steps, kStripRows / kPerStep * kScoreStride);
          arena.take(grad_keys_, kTileKeys * depth_);
          arena.take(grad_values_, kTileKeys * width_);
          arena.take(spare_, kLanes * greater(depth_, width_));
        }) {}

  bool failed() const { return arena_.failed(); }

  NOINLINE void run_job(i64 kv_batch, i64 kv_head, i64 split, i64 copy) {
    kv_head_ = kv_head, split_ = split, copy_ = copy, sequence_ = in_.sequence(kv_batch);
    const i64 sharers = in_.batches() / call_.kv_batches;
    for (i64 first = split * kTileKeys; first < sequence_.keys; first += call_.splits * kTileKeys) {
      const i64 count = lesser<i64>(kTileKeys, sequence_.keys - first);
      key_rows_ = {};
      clear(grad_keys_, count * depth_);
      clear(grad_values_, count * width_);
      for (i64 batch = kv_batch * sharers; batch < (kv_batch + 1) * sharers; ++batch) {
        visibility_.move_to(batch, sequence_, first);
        has_columns_ = false;
        for (i64 head = kv_head * in_.group(); head < (kv_head + 1) * in_.group(); ++head) {
          for (i64 query = 0; query < sequence_.queries; query += kStripRows) {
            // A hidden strip costs less than a look at the clock.
            const bool was_visible = visit_strip(head, query, lesser<i64>(kStripRows, sequence_.queries - query));
            if ((was_visible || query == 0) && is_interrupted(call_.runtime)) return;
          }
        }
        columns_.flush();
      }
      write_tile(call_.grad_key, kv_batch, grad_keys_, depth_);
      write_tile(call_.grad_value, kv_batch, grad_values_, width_);
    }
  }

 private:
  i64 first_key() const { return sequence_.first_key + visibility_.keys.first; }

  NOINLINE void write_tile(const View<Stored::Raw, 4>& gradient, i64 kv_batch, const Real* totals, i64 stride) {
    const MaskedKeys& tile = visibility_.keys;
    for (i64 k = 0; gradient.data && k < tile.count; ++k) {
      write_row<Stored>(gradient.at(kv_batch, kv_head_, first_key() + k), totals + k * stride, gradient.size[3], 1);
    }
  }

  // Returns false if the strip could be ruled out as a whole.
  bool visit_strip(i64 head, i64 first_query, int rows) {
    const MaskedKeys& tile = visibility_.keys;
    // The rows at which the block changes are enough to rule a strip out.
    for (i64 r = 0; r < rows; r += rows_[r].run) rows_[r] = map_.row(tile.batch, head, first_query + r);
    rows_[rows - 1] = map_.row(tile.batch, head, first_query + rows - 1);
    if (!visibility_.may_see(rows_, rows)) return false;
    map_.list_rows(tile.batch, head * sequence_.queries + first_query, rows, rows_);

    const Rows<Stored> queries(in_.query, tile.batch, head, sequence_.first_query + first_query, rows);
    const Rows<Stored> grad_out(call_.grad_out, tile.batch, head, sequence_.first_query + first_query, rows);
    bool is_packed = false;
    Span spans[kStripGroups];
    for (int r = 0; r < rows; r += kGroupRows) {
      const int count = lesser(kGroupRows, rows - r);
      const Span span = spans[r / kGroupRows] = visibility_.narrow(rows_ + r, count);
      if (span.keys() < tile.count) {
        clear(weights_.steps + r / kPerStep * kScoreStride, steps_over(count) * kScoreStride);
        clear(grad_scores_.steps + r / kPerStep * kScoreStride, steps_over(count) * kScoreStride);
      }
      if (span.empty()) continue;
      if (!key_rows_.data) pack_tile();
      if (!has_columns_) columns_.prepare(call_.captures, tile.batch, tile.first), has_columns_ = true;
      if (!is_packed) pack_left(queries, in_.scale, packed_queries_), pack_left(grad_out, 1, packed_grad_out_);
      is_packed = true;
      visit_group(r, count, span);
    }
    if (is_packed && call_.grad_value.data) {
      add_to_keys(rows, spans, weights_.steps, as_right(grad_out, packed_grad_out_, repacked_, width_), 1, grad_values_);
    }
    if (is_packed && call_.grad_key.data) {
      add_to_keys(rows, spans, grad_scores_.steps, as_right(queries, packed_queries_, repacked_, depth_), in_.scale, grad_keys_);
    }
    return true;
  }

  // totals += scores^T @ factors, over the rows that see each group of keys.
  NOINLINE void add_to_keys(int rows, const Span* spans, const Operand* scores, const Right& factors, Real scale, Real* totals) {
    const int keys = visibility_.keys.count;
    for (int key = 0; key < keys; key += kGroupRows) {
      const int count = lesser(kGroupRows, keys - key);
      const auto misses = [&](int group) { return spans[group].first >= key + count || spans[group].end <= key; };
      int first = 0, last = ceil_div(rows, kGroupRows);
      while (first < last && misses(first)) ++first;
      while (first < last && misses(last - 1)) --last;
      if (first == last) continue;
      const int top = first * kGroupRows / kPerStep, steps = steps_over(lesser(last * kGroupRows, rows)) - top;
      multiply_transposed(count, scores + top * kScoreStride + key, factors.from_step(top), steps,
                          {totals + key * factors.step, factors.step, 0, factors.step, kKeepAll, scale});
    }
  }

  void pack_tile() {
    const MaskedKeys& tile = visibility_.keys;
    const Rows<Keys> keys(in_.key, tile.batch, kv_head_, first_key(), tile.count);
    if (!in_.is_decoding(sequence_)) key_columns_ = pack_transposed(keys, spare_, packed_key_columns_);
    key_rows_ = pack_panels(keys, in_.scale, packed_key_rows_);
    const Rows<Values> values(in_.value, tile.batch, kv_head_, first_key(), tile.count);
    value_columns_ = pack_transposed(values, spare_, packed_value_columns_);
  }

  void visit_group(int first_row, int count, Span span) {
    const MaskedKeys& tile = visibility_.keys;
    const QueryRow& top = rows_[first_row];
    Real *weights = weights_.group(first_row), *grads = grad_scores_.group(first_row);
    if (in_.is_decoding(sequence_)) {
      const Rows<Stored> queries(in_.query, tile.batch, top.head, sequence_.first_query + top.index, count);
      const Rows<Keys> keys(in_.key, tile.batch, kv_head_, first_key(), tile.count);
      const DecodedGroup group{0, count, 0, span};
      dot_products(&group, 1, copy_rows(queries, in_.scale, decoded_queries_), keys, 0, spare_, weights);
    } else {
      multiply(count, {packed_queries_ + first_row * query_stride_, query_stride_}, key_columns_, steps_over(in_.depth()),
               {weights, kScoreStride, span.first_column(), span.end_column(), nullptr, Real(in_.scale)});
    }
    multiply(count, {packed_grad_out_ + first_row * grad_out_stride_, grad_out_stride_}, value_columns_,
             steps_over(in_.value_depth()), {grads, kScoreStride, span.first_column(), span.end_column(), nullptr});
    const i64 stride = call_.query_sums.stride[3], top_row = sequence_.first_query + top.index;
    Real* grad_query = call_.query_sums.at(split_, tile.batch, top.head) + top_row * stride;
    const Rows<Stored> next_queries(in_.query, tile.batch, top.head, top_row + kStripRows, count);
    const Rows<Stored> next_grad_out(call_.grad_out, tile.batch, top.head, top_row + kStripRows, count);
    for (int r = 0; r < count; ++r) {
      // A row at a time, so that these arrive while the arithmetic goes on.
      if (call_.query_sums.data) prefetch<kToL1>(grad_query + r * stride, depth_);
      next_queries.prefetch(r, r + 1);
      next_grad_out.prefetch(r, r + 1);
      differentiate_row(rows_[first_row + r], r, span, weights, grads);
    }
    weights_.finish_group(first_row, count, span), grad_scores_.finish_group(first_row, count, span);
    if (!call_.query_sums.data) return;
    grad_rows_.multiply_by(grads, count, key_rows_, span, {grad_query, stride, 0, depth_, kKeepAll, Real(in_.scale)}, spare_);
  }

  // Turns the scores of a group's row `r` into weights, and the weights' gradients into the scores'.
  NOINLINE void differentiate_row(const QueryRow& row, int r, Span span, Real* group_weights, Real* group_grads) {
    const i64 batch = visibility_.keys.batch;
    const Real* terms = call_.row_terms.at(batch, row.head, sequence_.first_query + row.index);
    const RealV shift = splat<RealV>(terms[0]), inverse_sum = splat<RealV>(terms[1]), delta = splat<RealV>(terms[2]);
    RealV* weights = reinterpret_cast<RealV*>(group_weights + r * kScoreStride);
    RealV* grads = reinterpret_cast<RealV*>(group_grads + r * kScoreStride);
    const bool has_fringe = !visibility_.fringe.empty();
    Score::Row mod{call_.captures, columns_, batch, row.head, row.index};
    RealV factors[kTileVectors];
    if constexpr (kDrops) {
      const RowDropout dropout(in_.dropout, batch, row.head, row.index);
      for (i64 v = span.first_vector(), end = span.end_vector(); v < end; ++v) {
        grads[v] *= factors[v] = dropout.factors(visibility_.keys.first + v * kLanes);
      }
    }
    for (i64 v = span.first_vector(), end = span.end_vector(); v < end; ++v) {
      Bool reported_by_forward;
      const RealV score = weights[v];
      RealV weight = softmax_exp(mod.value(v, score, reported_by_forward) - shift) * inverse_sum;
      if (has_fringe) weight = select(lanes_in(visibility_.seen[r], v), weight, RealV{});
      // Where the weight is 0 the mod's derivative may be infinite, and must not count.
      const Bool active = op_ne(weight, RealV{});
      const RealV grad = mod.backward(v, score, weight * (grads[v] - delta), active, call_.capture_gradients, copy_);
      weights[v] = kDrops ? weight * factors[v] : weight;
      const RealV counted = select(active, grad, RealV{});
      grad_rows_.put(group_grads, r, v * kLanes, counted);
      if constexpr (IN_PAIRS) grads[v] = counted;
    }
    mod.finish(call_.capture_gradients, copy_);
  }

  const BackwardCall& call_;
  const Attention& in_;
  const BlockMap& map_;
  const i64 depth_, width_, query_stride_, grad_out_stride_;
  i64 kv_head_, split_, copy_;
  Sequence sequence_;
  Visibility visibility_;
  Score::Columns columns_;
  bool has_columns_;
  QueryRow rows_[kStripRows];
  Right key_columns_, key_rows_, value_columns_;
  Operand *packed_key_columns_, *packed_key_rows_, *packed_value_columns_, *packed_queries_, *packed_grad_out_, *repacked_;
  WeightColumns weights_, grad_scores_;
  WeightRows grad_rows_;
  Real *decoded_queries_, *grad_keys_, *grad_values_;
  Stored::Raw* spare_;
  Arena arena_;
};

ENTRY_POINT(const BackwardCall& call) {
  const Attention& in = call.attention;
  const BlockMap map(call.runtime, in);
  if (call.runtime.report->failure) return;
  const i64 splits = call.splits, jobs = call.kv_batches * in.kv_heads() * splits;

  for_all_rows(call, begin_rows);
  Tasks tasks{call.tasks};
  run_on_threads(call.runtime, tasks.count, [&] {
    BackwardWorker worker(call, map);
    for (i64 task; !worker.failed() && !is_interrupted(call.runtime) && tasks.take(task);) {
      if (call.tasks_own_heads) {
        for (i64 batch = 0; batch < call.kv_batches; ++batch) worker.run_job(batch, task, 0, 0);
        continue;
      }
      for (i64 job = task; job < jobs; job += tasks.count) {
        const i64 rank = job / splits / in.kv_heads();
        worker.run_job(kRagged ? in.by_cost.data[rank] : rank, job / splits % in.kv_heads(), job % splits, task);
      }
    }
  });
  if (call.grad_query.data && !is_interrupted(call.runtime)) for_all_rows(call, finish_rows);
}
