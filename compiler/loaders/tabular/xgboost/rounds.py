"""How many trees lie in the rounds up to a model's best_iteration."""

from __future__ import annotations

import itertools
import json

from compiler.errors import InputError
from compiler.loaders.tabular.xgboost.files import BoosterFile
from compiler.loaders.tabular.xgboost.forensics import grew_one_at_a_time
from compiler.loaders.tabular.xgboost.objectives import base_margins


def _parallel_trees(file: BoosterFile, rounds: int) -> int | None:
    """num_parallel_tree, by whatever shows it in a file that may not state it. `rounds` are those up to the best."""
    if file.parallel_trees:
        return file.parallel_trees
    if file.outputs > 1:  # a round's trees of one output lie together
        return len(list(itertools.takewhile(lambda tree: tree.first_output == 0, file.trees))) or None
    wrapper = json.loads(file.attributes.get("scikit_learn", "{}"))
    if limit := file.attributes.get("best_ntree_limit", wrapper.get("best_ntree_limit")):
        return max(int(limit) // rounds, 1)
    count = len(file.trees)
    if all(count % parallel for parallel in range(2, count // rounds + 1)):
        return 1
    return 1 if grew_one_at_a_time(file, float(base_margins(file, file.version)[0])) else None


def trees_up_to_best(file: BoosterFile, parallel_trees: int | None = None) -> int | None:
    """None if it has no best iteration. `parallel_trees` is used where the file does not show its own."""
    if file.best_iteration is None or not file.trees:
        return None
    rounds = file.best_iteration + 1
    if rounds < 1:
        raise InputError(f"The model's best_iteration is {file.best_iteration}.")
    if file.round_starts:
        return file.round_starts[min(rounds, len(file.round_starts) - 1)]
    parallel = _parallel_trees(file, rounds) or parallel_trees
    if parallel is None:
        raise InputError(
            f"The model's best_iteration counts rounds, but this file of {file.library} does not show how many trees "
            'a round has. Add the compiler option "num_parallel_tree" with its value in training, by default 1.'
        )
    return min(rounds * parallel * file.outputs, len(file.trees))
