"""The general matrix multiplication (GEMM) behind matrix products and convolutions. `product.py` has its loop nest."""
