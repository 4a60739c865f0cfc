// Dropout's bits: a hash of the seed and of a weight's four indices, as in portable/dropout.py.
// Nothing is stored, and no bit depends on which thread asks for it, or when.

struct Dropout {
  i64 seed, offset;
  i64 threshold;  // a weight is dropped if its 32 bits are below this
  double factor;  // on the others
};

template <class Word> INLINE Word mixed(Word word, u32 key = 0) {
  word = (word ^ word >> 16) * 0x21f0aaad ^ key;
  word = (word ^ word >> 15) * 0x735a2d97;
  return word ^ word >> 15;
}

// The bits of one query. Two chains give it a key of 64 bits, so that no two queries share one.
class RowDropout {
 public:
  RowDropout() = default;
  NOINLINE RowDropout(const Dropout& dropout, i64 batch, i64 head, i64 query)
      : threshold_(dropout.threshold), factor_(dropout.factor) {
    const i64 words[] = {dropout.seed, dropout.seed >> 32, dropout.offset, dropout.offset >> 32, batch, head, query};
    for (const u32 word : words) first_ = mixed(first_ ^ word), second_ = mixed(second_ ^ word);
  }

  // For the keys from `key` on: 0 where the weight is dropped, and else the factor on it.
  INLINE RealV factors(i64 key) const {
    const Vec<u32> bits = mixed((lane_numbers<Vec<u32>>() + u32(key)) ^ first_, second_);
    return select(convert<Bool>(bits >= threshold_), splat<RealV>(factor_), RealV{});
  }

 private:
  u32 first_ = 0x243f6a88, second_ = 0x85a308d3, threshold_;
  Real factor_;
};
