/* Adds the product of two tiles in shared memory to each thread's totals. Slices of the group take turns along the depth. */
if ($busy) {
#pragma unroll
  for (int turn = 0; turn < $turns; turn++) {
    const int chunk = turn * $slices + $slice;
    $pack lefts[$own_rows];
#pragma unroll
    for (int i = 0; i < $own_rows; i++) lefts[i] = ($left)[SWIZZLED(i * $row_gap + $row, chunk, $chunks)];
#pragma unroll
    for (int j = 0; j < $own_columns; j++) {
      const $pack rights = ($right)[SWIZZLED(j * $column_gap + $column, chunk, $chunks)];
#pragma unroll
      for (int part = 0; part < $chunk_length; part++) {
#pragma unroll
        for (int i = 0; i < $own_rows; i++) $totals[i][j] += lefts[i].at[part] * rights.at[part];
      }
    }
  }
}
