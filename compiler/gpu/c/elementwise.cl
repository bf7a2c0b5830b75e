/* One thread for each pack of neighbouring elements. */
const int element = GROUP * THREADS + THREAD;
if (element >= $count) return;
$position
$store
