/* Attention, without its scores ever leaving shared memory. A group takes $queries queries past the keys, $keys at a time.
 * It keeps each query's highest score and sum of exponentials so far, and scales its totals down when the highest rises. */
SHARED $pack memory[$memory_chunks];
SHARED float factors[$queries];
const int row_tiles = ($rows + $queries - 1) / $queries, first_row = GROUP % row_tiles * $queries, first_column = 0;
const int own_query = THREAD / $lanes, lane = THREAD % $lanes;
$batch
$declarations
float peak = -INFINITE, total = 0;

$fetch_queries
{
  const int next_key = 0;
  $fetch_keys
}
$place_queries
#pragma unroll 1
for (int first_key = 0; first_key < $length; first_key += $keys) {
  const int next_key = first_key + $keys;
  $place_keys
  $fetch_values
  BARRIER();
  {
    $multiply_scores
    $spill_scores
  }
  BARRIER();
  $place_values
  if (next_key < $length) {
    $fetch_keys
  }

  /* $lanes threads share each query's row of scores. */
  float scores[$own_keys], highest = peak, sum = 0;
  const int row = min(first_row + own_query, $rows - 1);
#pragma unroll
  for (int i = 0; i < $own_keys; i++) {
    const int tile_column = i * $lanes + lane, column = min(first_key + tile_column, $length - 1);
    float result = 0;
#pragma unroll
    for (int slice = 0; slice < $slices; slice++) result += $spilled[slice * $slice_length + own_query * $row_length + tile_column];
    $steps
    scores[i] = first_key + tile_column < $length ? $score : -INFINITE;
    highest = fmax(highest, scores[i]);
  }
  $share_highest
  const float base = highest == -INFINITE ? 0 : highest, factor = exp(peak - base);
#pragma unroll
  for (int i = 0; i < $own_keys; i++) {
    const int tile_column = i * $lanes + lane;
    const float weight = exp(scores[i] - base);
    sum += weight;
    /* A NaN stays in the sum alone, which decides the row at the end. */
    ($weights)[SWIZZLED(own_query, tile_column / $chunk_length, $keys / $chunk_length)].at[tile_column % $chunk_length] = fmax(weight, 0.0f);
  }
  total = total * factor + sum;
  peak = highest;
  if (lane == 0) factors[own_query] = fmax(factor, 0.0f);
  BARRIER();
  $scale
  $multiply_values
  BARRIER();
}
$share_total
if (lane == 0) factors[own_query] = total > 0 ? 1 / total : $length ? $without_softmax : 0;
BARRIER();
$scale
$finish
