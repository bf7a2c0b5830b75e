/* Starts to read this thread's chunks of a tile. A chunk is 16 bytes of one row, once it is in shared memory. */
#pragma unroll
for (int i = 0; i < $loads; i++) {
  $slot
  const int row = $first_row + tile_row;
  if (!($owned)) continue;
#if $contiguous
  const int k = $start + chunk * $chunk_length;
  $locate
  const bool valid = $valid;
  for (int part = 0; part < $chunk_length; part++) $held[i].at[part] = 0;
  if (valid) $held[i] = *(GLOBAL const $pack*)($tensor + ($offset));
#else
#pragma unroll
  for (int part = 0; part < $chunk_length; part++) {
    const int k = $start + chunk * $chunk_length + part;
    $locate
    const int at = $offset;
    $held[i].at[part] = $valid ? $tensor[at] : 0;
  }
#endif
}
