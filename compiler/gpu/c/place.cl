/* Puts the chunks that were read into shared memory. */
#pragma unroll
for (int i = 0; i < $loads; i++) {
  $slot
  if (!($owned)) continue;
  $tile_pack converted;
#pragma unroll
  for (int part = 0; part < $chunk_length; part++) converted.at[part] = $converted;
  ($tile)[$place] = $same ? *($tile_pack*)&$held[i] : converted;
}
