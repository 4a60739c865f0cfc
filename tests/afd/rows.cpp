// Combines and quantises the rows on its standard input. Appended to the kernels' source.

#include <stdio.h>

template <class Format> void convert_rows() {
  constexpr int kHidden = 7171, kRouted = 8;
  static u16 rows[kRouted + 1][kHidden], sums[kHidden];
  static i8 quantised[kHidden];
  float weights[kRouted];
  fread(rows, sizeof rows, 1, stdin);
  fread(weights, sizeof weights, 1, stdin);
  combine_rows<Format>(sums, rows[0], weights, kRouted, kHidden);
  const float scale = quantise_row<Format>(quantised, rows[0], nullptr, kHidden);
  fwrite(sums, sizeof sums, 1, stdout);
  fwrite(quantised, sizeof quantised, 1, stdout);
  fwrite(&scale, sizeof scale, 1, stdout);
}

int main() {
  convert_rows<Float16>();
  convert_rows<BFloat16>();
}
