#pragma unroll
for (int i = $first; i < $last; i++) {
#pragma unroll
  for (int j = 0; j < $own_columns; j++) {
    const int tile_row = i * $row_gap + $row, tile_column = j * $column_gap + $column;
    $statement
  }
}
