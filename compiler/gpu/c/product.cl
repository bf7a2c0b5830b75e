/* Matrix products and convolutions. A group computes one tile. Both operands pass through shared memory, $step of the
 * depth at a time, in two stages: the next step is read while this one is multiplied. A convolution's left
 * operand is gathered from the image as it is read. */
SHARED $pack memory[$memory_chunks];
const int column_tiles = ($columns + $tile_columns - 1) / $tile_columns, row_tiles = ($rows + $tile_rows - 1) / $tile_rows;
const int first_column = GROUP % column_tiles * $tile_columns, first_row = GROUP / column_tiles % row_tiles * $tile_rows;
const int steps = ($depth + $step - 1) / $step;
$batch
$declarations

#pragma unroll
for (int next = 0; next < $ahead; next++) {
  $fetch_left
  $fetch_right
  $place_left
  $place_right
}

#pragma unroll 1
for (int step = 0; step < steps; step++) {
  const int next = step + $ahead;
  BARRIER();
  if (next < steps) {
    $fetch_left
    $fetch_right
  }
  $multiply
  if (next < steps) {
    $place_left
    $place_right
  }
}
$finish
