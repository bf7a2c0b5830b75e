/* Depthwise convolution and pooling: one thread for each pack of $width channels of a pixel. */
const int element = GROUP * THREADS + THREAD;
if (element >= $count) return;
$position
$type totals[$width];
for (int part = 0; part < $width; part++) totals[part] = $start;
int counted = 0;
#pragma unroll $unrolled
for (int tap = 0; tap < $taps; tap++) {
  $place
  counted += $counts;
  const bool inside = $inside;
  $reads
#pragma unroll
  for (int part = 0; part < $width; part++) {
    const $type a = totals[part], b = $term;
    if (inside) totals[part] = $combine;
  }
}
$store
