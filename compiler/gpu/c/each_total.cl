#pragma unroll
for (int i = $first; i < $last; i++) {
#pragma unroll
  for (int j = 0; j < $own_columns; j++) {
#pragma unroll
    for (int e = 0; e < $parts; e++) {
      const int tile_row = i * $row_gap + $row, tile_column = j * $column_gap + $column;
      $statement
    }
  }
}
