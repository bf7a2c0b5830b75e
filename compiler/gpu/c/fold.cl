$type $name = $start;
for (int first = lane; first < $length; first += $width * $block) {
  $type part = $start; /* a long sum loses far less in two levels than in one */
  for (int at = first; at < min($length, first + $width * $block); at += $width) {
    $steps
    const $type a = part, b = $term;
    part = $combine;
  }
  const $type a = $name, b = part;
  $name = $combine;
}
