/* Combines the values that $width neighbouring threads hold in $name, and gives each of them the result. */
#if $width > 1
partial[THREAD] = $name;
BARRIER();
for (int gap = $width / 2; gap > 0; gap /= 2) {
  if (lane < gap) {
    const $type a = partial[THREAD], b = partial[THREAD + gap];
    partial[THREAD] = $combine;
  }
  BARRIER();
}
$name = partial[THREAD - lane];
BARRIER();
#endif
