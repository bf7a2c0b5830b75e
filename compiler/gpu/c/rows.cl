/* Reductions, softmax and normalisation: $width threads share each row. Spare threads repeat the last row, since every
 * thread must reach each barrier. */
SHARED $type partial[THREADS];
const int lane = THREAD % $width, wanted = GROUP * (THREADS / $width) + THREAD / $width, row = min(wanted, $rows - 1);
$position
$folds
for (int at = lane; wanted == row && at < $stored; at += $width) {
  $store
}
