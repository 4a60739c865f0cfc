// The tasks of a call whose batch entries all have the same lengths.

class Partition {
 public:
  i64 threads, splits;

  NOINLINE Partition(const Runtime& runtime, const Attention& call, i64 /* most_splits */)
      : kv_heads_(call.kv_heads()),
        head_rows_(call.group() * call.queries()),
        head_bundles_(ceil_div(head_rows_, kBundleRows)),
        bundles_(call.batches() * kv_heads_ * head_bundles_) {
    const double rows = 1.0 * call.batches() * call.heads() * greater(call.queries(), kMaxDecodeRows / 2);
    threads = threads_worth_using(call, rows * call.keys(), runtime.threads);
    const i64 wanted = threads == 1 ? 1 : 4 * threads;  // several each, as their costs differ
    splits = greater<i64>(1, lesser(ceil_div(wanted, bundles_), call.keys() / (2 * kTileKeys)));
    threads = lesser(threads, pieces());
  }

  i64 most_rows() const { return lesser(head_rows_, (splits > 1 ? 1 : kMaxStripBundles) * kBundleRows); }
  i64 most_split_rows() const { return most_rows(); }
  i64 split_tasks() const { return splits > 1 ? pieces() : 0; }

  // Later queries come first: under a causal mask they cost the most.
  Task task(i64 number) const {
    const i64 head = number / splits / head_bundles_, end = head_bundles_ - number / splits % head_bundles_;
    const i64 first_row = (end - length(number)) * kBundleRows;
    const int rows = lesser(end * kBundleRows, head_rows_) - first_row;
    return {{head / kv_heads_, head % kv_heads_, first_row, rows}, number % splits, splits};
  }

  // Hands the next task to whichever thread asks.
  bool take(i64& number) {
    number = __atomic_load_n(&next_, __ATOMIC_RELAXED);
    while (number < pieces()) {
      const i64 after = number + length(number);
      if (__atomic_compare_exchange_n(&next_, &number, after, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return true;
    }
    return false;
  }

 private:
  // A piece is one share of one bundle. A task is a run of pieces, and is named by the first.
  i64 pieces() const { return bundles_ * splits; }

  // Strips shrink toward the end of the call, so that the threads finish together. The cuts depend
  // on the position alone, never on timing.
  NOINLINE i64 length(i64 task) const {
    if (splits > 1) return 1;
    const i64 left_in_head = head_bundles_ - task % head_bundles_;
    const i64 fair = threads == 1 ? bundles_ : ceil_div(bundles_ - task, 2 * threads);
    return ceil_div(left_in_head, ceil_div(left_in_head, lesser(fair, kMaxStripBundles)));
  }

  i64 kv_heads_, head_rows_, head_bundles_, bundles_, next_ = 0;
};
