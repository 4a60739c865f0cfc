// What the backward kernel takes, and what it does once for each query: before the tiles, and after.

struct BackwardCall {
  Runtime runtime;
  Attention attention;
  View<const Stored::Raw, 4> grad_out, out;
  View<const Real, 3> grad_lse, row_max, row_sum;
  View<Real, 4> row_terms;  // room for [batch, head, query, (shift, 1 / sum, delta)]
  // Each of the next four is null if it is not wanted.
  View<Real, 5> query_sums;  // room for [split, batch, head, query, depth padded to whole vectors]
  View<Stored::Raw, 4> grad_query;  // also null if it is `query_sums` itself
  View<Stored::Raw, 4> grad_key, grad_value;  // in the query's type, also for narrower keys
  i64 kv_batches;  // 1 if the batch shares its keys and values
  i64 splits;
  i64 tasks;
  i64 tasks_own_heads;  // then tasks share one copy of each captured tensor's gradient
  CaptureGradients capture_gradients;
  Captures captures;
};

// A weight is exp(score - shift) / sum, and its score's gradient is weight * (grad_out . value - delta).
NOINLINE void begin_rows(const BackwardCall& call, i64 b, i64 h, i64 first, i64 end) {
  const i64 depth = call.attention.value_depth();
  for (i64 q = first; q < end; ++q) {
    RealV dot{};
    for (i64 d = 0; d < depth; d += kLanes) {
      const auto read = [&](const View<const Stored::Raw, 4>& rows) {
        return read_strided<Stored>(rows.at(b, h, q) + d * rows.stride[3], rows.stride[3], depth - d);
      };
      dot += read(call.grad_out) * read(call.out);
    }
    const Real max = *call.row_max.at(b, h, q), sum = *call.row_sum.at(b, h, q);
    Real* terms = call.row_terms.at(b, h, q);
    terms[0] = max == -kInfinity ? 0 : max;
    terms[1] = sum == 0 ? 0 : 1 / sum;
    terms[2] = sum == 0 ? 0 : sum_of_lanes(dot) - *call.grad_lse.at(b, h, q);
    for (i64 split = 0; call.query_sums.data && split < call.splits; ++split) {
      clear(call.query_sums.at(split, b, h) + q * call.query_sums.stride[3], call.query_sums.size[4]);
    }
  }
}

NOINLINE void finish_rows(const BackwardCall& call, i64 b, i64 h, i64 first, i64 end) {
  const View<Real, 5>& sums = call.query_sums;
  for (i64 q = first; q < end; ++q) {
    Real* total = sums.at(0, b, h) + q * sums.stride[3];
    for (i64 split = 1; split < call.splits; ++split) {
      for (i64 d = 0; d < sums.size[4]; d += kLanes) store(total + d, load(total + d) + load(total + split * sums.stride[0] + d));
    }
    write_row<Stored>(call.grad_query.at(b, h, q), total, call.attention.depth(), 1);
  }
}

// Each task takes one split's share of a head's queries.
NOINLINE void for_all_rows(const BackwardCall& call, void (*visit)(const BackwardCall&, i64, i64, i64, i64)) {
  const Attention& in = call.attention;
  Tasks tasks{in.batches() * in.heads() * call.splits};
  run_on_threads(call.runtime, call.tasks, [&] {
    for (i64 task; tasks.take(task);) {
      const i64 batch = task / call.splits / in.heads(), share = task % call.splits;
      const Sequence sequence = in.sequence(batch);
      const auto cut = [&](i64 number) { return sequence.first_query + sequence.queries * number / call.splits; };
      visit(call, batch, task / call.splits % in.heads(), cut(share), cut(share + 1));
    }
  });
}
