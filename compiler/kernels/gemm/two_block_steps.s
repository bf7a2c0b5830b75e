// Two steps of smmla or bfmmla on a tile of 6 rows and 16 columns, whose totals are v0 to v23.
// It needs all 32 registers, and LLVM spills if it is left to order the instructions. $$-names are filled in by two_block_steps.py.
.macro join first, second, upper, lower
  ldr q30, [\upper, $offset]
  ldr q\second, [\lower, $offset]
  zip1 v\first\().2d, v30.2d, v\second\().2d
  zip2 v\second\().2d, v30.2d, v\second\().2d
.endm

.macro columns at, top, middle, bottom, first, second, third
  ldr q31, [$weights, \at]
  $instruction v\top\().4s, v\first\().$parts, v31.$parts
  $instruction v\middle\().4s, v\second\().$parts, v31.$parts
  $instruction v\bottom\().4s, v\third\().$parts, v31.$parts
.endm

.macro step at, pairs:vararg
  columns \at + 0, 0, 8, 16, \pairs
  columns \at + 16, 1, 9, 17, \pairs
  columns \at + 32, 2, 10, 18, \pairs
  columns \at + 48, 3, 11, 19, \pairs
  columns \at + 64, 4, 12, 20, \pairs
  columns \at + 80, 5, 13, 21, \pairs
  columns \at + 96, 6, 14, 22, \pairs
  columns \at + 112, 7, 15, 23, \pairs
.endm

join 24, 25, $row0, $row1
join 26, 27, $row2, $row3
join 28, 29, $row4, $row5
step 0, 24, 26, 28
step 128, 25, 27, 29

.purgem join
.purgem columns
.purgem step
