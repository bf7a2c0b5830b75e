/* As rows.cl, for rows so short that they are read once, into registers. */
SHARED $type partial[THREADS];
const int lane = THREAD % $width, wanted = GROUP * (THREADS / $width) + THREAD / $width, row = min(wanted, $rows - 1);
$position
$data_pack held[$turns];
$pack values[$turns];
#pragma unroll
for (int turn = 0; turn < $turns; turn++) {
  const int at = min((turn * $width + lane) * $pack_length, $length - $pack_length);
  held[turn] = $read;
}
$folds
#pragma unroll
for (int turn = 0; turn < $turns; turn++) {
  const int at = min((turn * $width + lane) * $pack_length, $length - $pack_length);
  $compute
}
#pragma unroll
for (int turn = 0; turn < $turns; turn++) {
  const int at = (turn * $width + lane) * $pack_length;
  if (wanted == row && at < $length) $write
}
