/* As multiply.cl, on tensor cores. A warp multiplies blocks of 16 x 16 by 16 x 8, and each thread has four of the totals. */
if ($busy) {
#pragma unroll
  for (int turn = 0; turn < $turns; turn++) {
    const int chunk = 2 * (turn * $slices + $slice), lane = THREAD % 32;
#if TENSOR_CORES
    u32 lefts[$own_rows][4], rights[4];
#pragma unroll
    for (int i = 0; i < $own_rows; i++)
      load_blocks(lefts[i], $left + SWIZZLED(i * $row_gap + $row * 16 + lane % 16, chunk + lane / 16, $chunks));
#pragma unroll
    for (int j = 0; j < $own_columns; j += 2) {
      load_blocks(rights, $right + SWIZZLED((j + lane / 16) * $column_gap + $column * 8 + lane % 8, chunk + lane / 8 % 2, $chunks));
#pragma unroll
      for (int i = 0; i < $own_rows; i++) {
        multiply_blocks($totals[i][j], lefts[i], rights[0], rights[1]);
        multiply_blocks($totals[i][j + 1], lefts[i], rights[2], rights[3]);
      }
    }
#else
    /* The same totals in plain code, so that a machine without the GPU can check the rest of the kernel. */
    for (int i = 0; i < $own_rows; i++)
      for (int j = 0; j < $own_columns; j++)
        for (int e = 0; e < 4; e++)
          for (int next = 0; next < 2; next++) {
            const $pack a = ($left)[SWIZZLED(i * $row_gap + $row * 16 + lane / 4 + e / 2 * 8, chunk + next, $chunks)];
            const $pack b = ($right)[SWIZZLED(j * $column_gap + $column * 8 + lane % 4 * 2 + e % 2, chunk + next, $chunks)];
            for (int part = 0; part < 8; part++) $totals[i][j][e] += from_half(a.at[part]) * from_half(b.at[part]);
          }
#endif
  }
}
