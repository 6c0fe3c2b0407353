"""The attention of Parakeet's and Canary's encoder, for training. transformers' is the reference.

That one projects the same positions again for each row, and under autocast it casts its input three
times and takes the queries through fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.replacement import Replacement
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.runtime.autocast import to_autocast_dtype

_ORIGINAL = "ParakeetEncoderAttention"
_MASKED_SCORE = -1e4
"""With the lowest float, a padding frame's scores could all overflow, and its output be NaN."""


class RelativeAttention(Replacement):
    """Self-attention with relative positions, as in Transformer-XL."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.attention_dropout = original.attention_dropout

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Tensor,
        attention_mask: Tensor | None = None,
        **_options: object,
    ) -> tuple[Tensor, None]:
        """Map ``(batch, time, width)`` to the same shape.

        ``position_embeddings`` is ``(batch, 2 * time - 1, width)``, from the largest distance down,
        and the same in each row. ``attention_mask`` is true where a frame may attend to another.
        """
        x, positions, content_bias, position_bias = to_autocast_dtype(
            hidden_states, position_embeddings[:1], self.bias_u, self.bias_v
        )
        queries = self._by_head(self.q_proj(x))
        position_keys = self._by_head(self.relative_k_proj(positions))
        by_distance = (queries + position_bias[:, None]) @ position_keys.mT
        scores = _by_key(by_distance) * queries.shape[-1] ** -0.5
        if attention_mask is not None:
            scores = torch.where(attention_mask, scores, _MASKED_SCORE)
        attended = F.scaled_dot_product_attention(
            queries + content_bias[:, None],
            self._by_head(self.k_proj(x)),
            self._by_head(self.v_proj(x)),
            attn_mask=scores,
            dropout_p=self.attention_dropout if self.training else 0.0,
        )
        return self.o_proj(attended.transpose(1, 2).flatten(2)), None

    def _by_head(self, x: Tensor) -> Tensor:
        """Turn ``(batch, time, width)`` into ``(batch, heads, time, head width)``."""
        return torch.unflatten(x, -1, self.bias_u.shape).transpose(1, 2)


def use_lean_attention(model: HfModel) -> None:
    """Replace the attention layers of any FastConformer in a model. Its state dict stays."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ != _ORIGINAL:
            continue
        if module.num_key_value_groups == 1 and not module.config.dropout_positions:
            model.set_submodule(name, RelativeAttention(module).train(module.training))


def _by_key(by_distance: Tensor) -> Tensor:
    """View ``(..., time, 2 * time - 1)`` as ``(..., time, time)``, each row from its own start."""
    time, distances = by_distance.shape[-2:]
    if time == 1:
        return by_distance
    skewed = by_distance.flatten(-2).narrow(-1, time - 1, time * (distances - 1))
    return torch.unflatten(skewed, -1, (time, distances - 1))[..., :time]
