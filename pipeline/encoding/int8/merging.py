"""Token merging: Bolya and others, arXiv 2210.09461."""

import torch
import torch.nn.functional as F
from torch import Tensor


def merge_tokens(
    tokens: Tensor, sizes: Tensor, keys: Tensor, importance: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Average `count` of the even tokens into the odd token that each is most like.

    Unlike the paper, it weighs each distance by the token's importance, which lessens the error.
    The even token that would cost the most to merge comes first in the result.

    Args:
        tokens: [n, tokens, dim].
        sizes: [n, tokens, 1], how many patches each token stands for.
        keys: [n, tokens, any], by whose cosines tokens are compared.
        importance: [n, tokens], positive.
        count: how many tokens go.

    Returns:
        The tokens [n, tokens - count, dim], and their sizes.
    """
    keys = F.normalize(keys, dim=2)
    cosines, nearest = (keys[:, ::2] @ keys[:, 1::2].mT).max(2)
    costs = (1 + 1e-4 - cosines) * importance[:, ::2]  # the 1e-4 keeps rounding from giving 0
    order = costs.topk(costs.shape[1]).indices
    kept, merged = order[:, :-count], order[:, -count:]
    odd = torch.arange(tokens.shape[1] // 2)[:, None]
    into = (nearest.gather(1, merged)[:, None] == odd).float()  # [n, odd tokens, count]

    moved = into * _rows(sizes, 2 * merged).mT
    new_sizes = sizes[:, 1::2] + moved.sum(2, keepdim=True)
    means = tokens[:, 1::2] * (sizes[:, 1::2] / new_sizes)
    means = means + (moved / new_sizes) @ _rows(tokens, 2 * merged)
    return (
        torch.cat([_rows(tokens, 2 * kept), means], 1),
        torch.cat([_rows(sizes, 2 * kept), new_sizes], 1),
    )


def _rows(values: Tensor, indices: Tensor) -> Tensor:
    """`values` [n, tokens, dim] at `indices` [n, count]. Whole rows are copied, unlike `gather`."""
    starts = torch.arange(values.shape[0])[:, None] * values.shape[1]
    return F.embedding(indices + starts, values.flatten(0, 1))


def attention_received(attention: Tensor) -> Tensor:
    """`attention` [n, heads, tokens, tokens], summed over heads and queries: [n, tokens]."""
    rows = attention.flatten(1, 2)
    return (torch.ones(1, rows.shape[1]) @ rows)[:, 0]  # ONNX Runtime's own sum is far slower
