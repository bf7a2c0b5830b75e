$type $name = $start;
#pragma unroll
for (int turn = 0; turn < $turns; turn++) {
#pragma unroll
  for (int part = 0; part < $pack_length; part++) {
    const $type a = $name, b = $term;
    if ((turn * $width + lane) * $pack_length < $length) $name = $combine;
  }
}
