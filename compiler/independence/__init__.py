"""Proves from a graph that each row of a batch gets the answer that it would get anywhere else, in any batch.

The proof starts from a claim about each output, and works back to the inputs. `claims.py` says what a claim means,
`proof.py` has a rule for each operator, and `indices.py` follows the arithmetic by which a row may find its own data.
Whatever no rule covers is left unproved.
"""

from compiler.independence.proof import find_obstacle

__all__ = ["find_obstacle"]
