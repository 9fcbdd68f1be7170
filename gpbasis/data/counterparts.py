"""What a query, or a new block, takes over from the data that were fitted."""

from typing import Any

import jax

from gpbasis.core.component import replace
from gpbasis.core.parameters import Free
from gpbasis.core.precision import FLOAT32, is_traced
from gpbasis.core.trees import map_parameters, parameters_of, same, tie, unstated_fields
from gpbasis.data.dataset import Data, Dataset
from gpbasis.data.noise import is_per_row
from gpbasis.data.observations import Obs
from gpbasis.operators.sites import per_row_values


def query_operator(model: Any, dataset: Dataset, op: Any) -> Any:
    """The operator with its parameters as fitted. One that only looks fitted is refused."""
    op = _fitted_operator(dataset, tie((model, dataset, op))[2])
    own = [block.op for block in dataset.blocks]
    is_copy = all(any(_is_unnamed(p) for _, p in parameters_of(tree)) for tree in (op, own))
    is_copy = is_copy and not is_traced(op, own) and not any(same(op, other) for other in own)
    if is_copy or unstated_fields(op):
        raise ValueError(
            f"The operator {op!r} has a parameter that is none of the fitted ones. Give it the "
            "same name= as in the data, or write its value as a number."
        )
    return op


def noise_for(dataset: Dataset, op: Any, request: str) -> Any:
    """The one noise of the blocks that have this operator."""
    blocks = [block for block in dataset.blocks if same(block.op, op)]
    if not blocks:
        raise ValueError(f"{request} needs a block of data with this operator. State the noise.")
    first, *others = blocks
    if any(is_per_row(block.noise, block.y.shape) for block in blocks):
        raise ValueError(f"{request} needs one noise level, but it is per row. State the noise.")
    if not all(same(first.noise, other.noise) for other in others):
        raise ValueError(f"{request} is ambiguous: the blocks' noises differ. State the noise.")
    return first.noise


def merged(model: Any, dataset: Dataset, data: Data) -> tuple[list[Obs], Data]:
    """New data with the fitted operators and noise, and all the data together."""
    blocks, added = list(dataset.blocks), []
    new = Dataset([*blocks, *Dataset.blocks_of(data)]).blocks[len(blocks) :]
    for block in tie((model, dataset, new))[2]:
        if dataset.dtype == FLOAT32 != block.dtype and not dataset.is_complex:
            x, y = block.x.astype(FLOAT32), block.y.astype(FLOAT32)
            block = replace(block, x=x, y=y, dtype=FLOAT32)
        block = replace(block, op=_fitted_operator(dataset, block.op))
        if block.noise is None and model._honours_exact_rows:
            noise = noise_for(dataset, block.op, "New data with noise=None")
            index = next(i for i, old in enumerate(blocks) if same(old.op, block.op))
            block = block._with_noise(_copy(noise))
        else:
            index = next((i for i, old in enumerate(blocks) if old._has_kind_of(block)), None)
        added.append(block)
        # Joining keeps a noise one parameter, and lets data that grow share compiled code.
        if index is None or per_row_values(block.op):
            blocks.append(block)
        else:
            blocks[index] = blocks[index]._joined(block)
    return added, blocks[0] if dataset.is_single and len(blocks) == 1 else blocks


def _fitted_operator(dataset: Dataset, op: Any) -> Any:
    """The data's copy of an operator, if that is where its unnamed parameters were fitted."""

    def form(op: Any) -> Any:
        return map_parameters(lambda p: None if _is_unnamed(p) else p, op)

    fitted = [block.op for block in dataset.blocks if same(form(block.op), form(op))]
    if not fitted or any(same(op, other) for other in fitted):
        return op
    if not all(same(fitted[0], other) for other in fitted):
        raise ValueError(
            "Several blocks fitted an operator like this one. Give its parameters a name=, or "
            "take the operator from posterior.data."
        )
    return _copy(fitted[0])


def _is_unnamed(parameter: Any) -> bool:
    return isinstance(parameter, Free) and not parameter.name


def _copy(tree: Any) -> Any:
    """New parameter objects, since one unnamed object may not stand in two places."""
    return jax.tree.map(lambda leaf: leaf, tree)
