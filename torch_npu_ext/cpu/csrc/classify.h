// The kernel behind create_block_mask: hidden, partial or full, for each block.

struct ClassifyCall {
  Runtime runtime;
  View<u8, 4> states;
  i64 queries, keys, q_block, kv_block;
  Captures captures;
};

BlockState classify_block(const Runtime& runtime, MaskedKeys& tile, i64 batch, i64 head, Bounds queries, Bounds keys) {
  bool some_visible = false, some_hidden = false;
  for (i64 first = keys.low; first <= keys.high; first += kTileKeys) {
    tile.move_to(batch, first, keys.high + 1);
    const BlockState verdict = tile.verdict(exactly(head), queries);
    some_visible |= verdict == kFull;
    some_hidden |= verdict == kHidden;
    if (verdict != kPartial) continue;
    if (is_interrupted(runtime)) break;

    const Span span{0, tile.count};
    const KeySet asked = keys_in(span);
    for (i64 query = queries.low; query <= queries.high; ++query) {
      if (query % 1024 == 1023 && is_interrupted(runtime)) break;  // A block may be very tall.
      if (some_visible && some_hidden && !Mask::kCanFault) return kPartial;
      const KeySet visible = tile.evaluate(head, query, asked, span);
      some_visible |= any(op_ne(visible, KeySet{}));
      some_hidden |= any(op_ne(visible, asked));
    }
  }
  return !some_visible ? kHidden : some_hidden ? kPartial : kFull;
}

ENTRY_POINT(const ClassifyCall& call) {
  const i64* size = call.states.size;
  Tasks tasks{size[0] * size[1] * size[2]};
  run_on_threads(call.runtime, tasks.count, [&] {
    MaskedKeys tile(call.runtime, call.captures);
    for (i64 task; !is_interrupted(call.runtime) && tasks.take(task);) {
      const i64 batch = task / size[2] / size[1], head = task / size[2] % size[1], row = task % size[2];
      const i64 q_end = (row + 1) * call.q_block;
      const Bounds queries{q_end - call.q_block, lesser(q_end, call.queries) - 1};
      for (i64 column = 0; column < size[3]; ++column) {
        const i64 kv_end = (column + 1) * call.kv_block;
        const Bounds keys{kv_end - call.kv_block, lesser(kv_end, call.keys) - 1};
        const BlockState state = classify_block(call.runtime, tile, batch, head, queries, keys);
        // As in torch, a block that overhangs the edge is never full.
        const bool overhangs = q_end > call.queries || kv_end > call.keys;
        call.states.at(batch, head, row)[column] = state == kFull && overhangs ? kPartial : state;
      }
    }
  });
}
