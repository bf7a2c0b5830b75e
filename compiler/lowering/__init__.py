"""The lowering stage: an optimised graph becomes a program of kernel calls over buffers."""
