// The tasks of a call whose sequences differ in length. They are listed beforehand, the dearest
// sequence first, and shrink as the remaining work does, so that the threads finish together.

class Partition {
 public:
  i64 threads;

  NOINLINE Partition(const Runtime& runtime, const Attention& call, i64 most_splits)
      : call_(call), most_splits_(most_splits) {
    for (i64 batch = 0; batch < call.batches(); ++batch) total_ += call.kv_heads() * head_pairs(call.sequence(batch));
    threads = threads_worth_using(call, total_, runtime.threads);
    list_all();  // This only counts them.
    if (!(list_ = static_cast<Task*>(malloc((tasks_.count + 1) * sizeof(Task))))) fail(runtime, kOutOfMemory);
    list_all();
    threads = lesser(threads, tasks_.count);
  }
  Partition(const Partition&) = delete;
  ~Partition() { free(list_); }

  i64 most_rows() const { return most_rows_; }
  i64 most_split_rows() const { return most_split_rows_; }
  i64 split_tasks() const { return split_tasks_; }
  Task task(i64 number) const { return list_[number]; }
  bool take(i64& number) { return tasks_.take(number); }

 private:
  // A few rows wait on memory, and take as long as some more would.
  double head_pairs(const Sequence& sequence) const {
    const i64 rows = call_.group() * sequence.queries;
    return rows ? 1.0 * greater(rows, kMaxDecodeRows / 2) * greater<i64>(sequence.keys, 1) : 0;
  }

  // Where a token's heads lie side by side, one head alone would use a small part of each page of
  // memory that it touches, and decoding would wait for the translation of addresses.
  i64 heads_together(const Sequence& sequence) const {
    if (!call_.is_decoding(sequence) || call_.key.stride[1] >= call_.key.stride[2]) return 1;
    // Without splits, only the heads can share a long sequence among the threads.
    const i64 parts = most_splits_ > 1 || threads == 1 ? 1 : i64(call_.kv_heads() * head_pairs(sequence) * 2 * threads / total_) + 1;
    return lesser(ceil_div(call_.kv_heads(), parts), kMaxHeadsTogether);
  }

  NOINLINE void list_all() {
    tasks_.count = 0, left_ = total_;
    list(true);
    split_tasks_ = tasks_.count;
    list(false);
  }

  NOINLINE void list(bool split_ones) {
    for (i64 rank = 0; rank < call_.batches(); ++rank) {
      const i64 batch = call_.by_cost.data[rank];
      const Sequence sequence = call_.sequence(batch);
      const i64 rows = call_.group() * sequence.queries, bundles = ceil_div(rows, kBundleRows);
      if (!rows) continue;
      const i64 together = heads_together(sequence);
      const double of_bundle = together * head_pairs(sequence) / bundles;
      const i64 wanted = threads == 1 ? 1 : i64(of_bundle * 4 * threads / total_ + 0.999);
      const i64 splits = greater<i64>(1, lesser(lesser(wanted, most_splits_), sequence.keys / (2 * kTileKeys)));
      if ((splits > 1) != split_ones) continue;
      for (i64 head = 0; head < call_.kv_heads(); head += together) {
        const int heads = lesser(together, call_.kv_heads() - head);
        // Later queries come first: under a causal mask they cost the most.
        for (i64 end = bundles, length; end > 0; end -= length, left_ -= length * of_bundle) {
          const double fair = threads == 1 ? kMaxStripBundles : left_ / (2 * threads * of_bundle);
          const i64 most = splits > 1 ? 1 : greater<i64>(1, lesser<double>(fair, kMaxStripBundles));
          length = ceil_div(end, ceil_div(end, most));
          const i64 first_row = (end - length) * kBundleRows;
          add({batch, head, first_row, int(lesser(end * kBundleRows, rows) - first_row), heads}, splits);
        }
      }
    }
  }

  void add(const Strip& strip, i64 splits) {
    if (splits > 1) most_split_rows_ = greater<i64>(most_split_rows_, strip.all_rows());
    most_rows_ = greater<i64>(most_rows_, strip.all_rows());
    for (i64 split = 0; split < splits; ++split, ++tasks_.count) {
      if (list_) list_[tasks_.count] = {strip, split, splits};
    }
  }

  const Attention& call_;
  i64 most_splits_, most_rows_ = 0, most_split_rows_ = 0, split_tasks_ = 0;
  double total_ = 0, left_ = 0;
  Tasks tasks_{0};
  Task* list_ = nullptr;
};
