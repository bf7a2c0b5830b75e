/* Combines the values that $width neighbouring threads hold in $name, and gives each of them the result. */
#if WARP > 1
#pragma unroll
for (int gap = 1; gap < $width && gap < WARP; gap *= 2) {
  const $type a = $name, b = __shfl_xor_sync(0xffffffff, $name, gap);
  $name = $combine;
}
#endif
#if $width > WARP
partial[THREAD] = $name;
BARRIER();
for (int gap = $width / 2; gap >= WARP; gap /= 2) {
  if (lane < gap) {
    const $type a = partial[THREAD], b = partial[THREAD + gap];
    partial[THREAD] = $combine;
  }
  BARRIER();
}
$name = partial[THREAD - lane];
BARRIER();
#endif
