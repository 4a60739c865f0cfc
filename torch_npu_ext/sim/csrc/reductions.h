// HCCL's data types, and the arithmetic of its reductions.

namespace {

// Both are in the order of HCCL's enums.
enum DataType { kInt8, kInt16, kInt32, kHalf, kFloat, kInt64, kBfloat = 11 };
enum Reduction { kSum, kProduct, kMaximum, kMinimum };

struct TypeFacts {
  const char* name;
  size_t bytes;
};

TypeFacts facts_of(DataType type) {
  constexpr TypeFacts known[] = {
      {"int8", 1},  {"int16", 2},  {"int32", 4},  {"float16", 2}, {"float32", 4}, {"int64", 8},
      {"uint64", 8}, {"uint8", 1}, {"uint16", 2}, {"uint32", 4},  {"float64", 8}, {"bfloat16", 2},
  };
  if (size_t(type) >= std::size(known)) raise_error("the chip's HCCL has no data type " + to_string(type));
  return known[type];
}

std::string checked_name(Reduction reduction, DataType type) {
  constexpr const char* names[] = {"sum", "product", "max", "min"};
  const std::string name = size_t(reduction) < std::size(names) ? names[reduction] : "such reduction";
  const bool lacks_product = type == kInt16 || type == kBfloat;
  if (reduction > kMinimum || (type > kInt64 && type != kBfloat) || (reduction == kProduct && lacks_product))
    raise_error("the chip's HCCL has no " + name + " of " + facts_of(type).name);
  return name;
}

// A float of 16 bits. Not every compiler has a type for these.
template <int kFraction>
struct Narrow {
  static constexpr int kOne = 1 << kFraction, kTop = 0x7FFF >> kFraction, kBias = kTop / 2, kInfinity = kTop << kFraction;

  Narrow(double value) {
    const double size = std::fabs(value);
    int magnitude = std::isnan(value) ? 0x7FFF : kInfinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(size), 1 - kBias);
      // A fraction that rounds up to 2 carries into the exponent, as it should.
      const int steps = std::nearbyint(std::ldexp(size, kFraction - exponent));
      magnitude = std::min(((exponent + kBias - 1) << kFraction) + steps, kInfinity);
    }
    bits = magnitude | std::signbit(value) << 15;
  }
  operator double() const {
    const int exponent = bits >> kFraction & kTop, fraction = bits & (kOne - 1);
    double size = fraction ? NAN : INFINITY;
    if (exponent != kTop) size = std::ldexp(exponent ? kOne + fraction : fraction, std::max(exponent, 1) - kBias - kFraction);
    return bits >> 15 ? -size : size;
  }

  uint16_t bits;
};

template <class Stored, class Wide = Stored>
void reduce_as(char* total, Bytes more, Reduction reduction) {
  Stored* totals = reinterpret_cast<Stored*>(total);
  for (size_t at = 0; at < more.size() / sizeof(Stored); ++at) {
    const Wide left = totals[at], right = reinterpret_cast<const Stored*>(more.data())[at];
    const bool keeps_left = left != left || (reduction == kMaximum ? left > right : left < right);
    totals[at] = Wide(reduction == kSum ? left + right : reduction == kProduct ? left * right : keeps_left ? left : right);
  }
}

// As on the device, the total is rounded to its type after each rank.
void reduce_into(char* total, Bytes more, DataType type, Reduction reduction) {
  switch (type) {
    case kInt8: return reduce_as<int8_t>(total, more, reduction);
    case kInt16: return reduce_as<int16_t>(total, more, reduction);
    case kInt32: return reduce_as<int32_t>(total, more, reduction);
    case kInt64: return reduce_as<int64_t>(total, more, reduction);
    case kHalf: return reduce_as<Narrow<10>, double>(total, more, reduction);
    case kBfloat: return reduce_as<Narrow<7>, double>(total, more, reduction);
    case kFloat: return reduce_as<float>(total, more, reduction);
  }
}

}  // namespace
