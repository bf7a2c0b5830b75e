; TVM has no LLVM bfloat type, so a kernel calls the instruction through this. $$-names are filled in by dot_products.py.
declare <$lanes x float> @llvm.$name(<$lanes x float>, <$parts x bfloat>, <$parts x bfloat>)

define <$lanes x float> @neo_bfloat16_dot(<$lanes x float> %total, <$lanes x i32> %data, <$lanes x i32> %weights) alwaysinline {
  %a = bitcast <$lanes x i32> %data to <$parts x bfloat>
  %b = bitcast <$lanes x i32> %weights to <$parts x bfloat>
  %sum = call <$lanes x float> @llvm.$name(<$lanes x float> %total, <$parts x bfloat> %a, <$parts x bfloat> %b)
  ret <$lanes x float> %sum
}
