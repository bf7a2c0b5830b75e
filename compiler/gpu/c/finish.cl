/* Stores a tile's totals. They pass through shared memory, where the slices' are added up, so that neighbouring threads
 * store neighbouring columns. Every operand is read before anything is stored, so that the reads overlap. */
#pragma unroll
for (int pass = 0; pass < $passes; pass++) {
  BARRIER();
  $spill
  BARRIER();
  $pack values[$turns];
#pragma unroll
  for (int turn = 0; turn < $turns; turn++) {
    $slot
    const int row = min(wanted_row, $rows - 1), column = min(wanted_column, $columns - $width);
    $locate
    $total_pack sums = *(SHARED_POINTER $total_pack*)$result;
#pragma unroll
    for (int slice = 1; slice < $slices; slice++) {
      const $total_pack more = *(SHARED_POINTER $total_pack*)($result + slice * $slice_length);
#pragma unroll
      for (int part = 0; part < $width; part++) sums.at[part] += more.at[part];
    }
    $compute
  }
#pragma unroll
  for (int turn = 0; turn < $turns; turn++) {
    $slot
    const int row = wanted_row, column = wanted_column;
    $locate
    if ($owned && row < $rows && column < $columns) $write
  }
}
