; Tells LLVM that every vector register changes here. $$-names are filled in by registers.py.
define void @neo_free_registers() alwaysinline {
  call void asm sideeffect "", "$clobbers"()
  ret void
}
