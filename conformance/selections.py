"""The fixed sample of the suites that is small enough to run on every change."""

from dataclasses import dataclass

ENTRIES = """
    add div.floor_rounding pow remainder lerp clamp where erfinv lgamma atanh logaddexp copysign
    sum prod var amax argmin logsumexp cumsum cummax sort topk median unique searchsorted
    __getitem__ index_put gather scatter_reduce.amax index_add masked_scatter nonzero take
    cat roll tril diag_embed as_strided unfold linspace arange eye multinomial
    addmm bmm einsum cdist fft.rfft linalg.cholesky linalg.solve linalg.qr linalg.eigh
"""
LAYERS = """
    conv2d conv_transpose1d max_pool2d avg_pool2d adaptive_avg_pool2d interpolate.bilinear
    pad.reflect batch_norm layer_norm group_norm scaled_dot_product_attention cross_entropy
    embedding embedding_bag gelu softplus dropout
"""
OTHER_SUITES = """
    nn.Linear nn.BatchNorm1d nn.GRUCell nn.LSTM optim.SGD _foreach_add _foreach_mul_ _foreach_norm
    aten._fused_adamw_ aten._amp_update_scale_ aten.copy_
"""


@dataclass(frozen=True)
class Selection:
    entries: list[str]
    max_samples: int
    # None stands for each suite's own dtypes.
    dtypes: list[str] | None = None


SELECTIONS = {
    "ops": Selection(ENTRIES.split() + [f"nn.functional.{name}" for name in LAYERS.split()], 2),
    "other suites": Selection(OTHER_SUITES.split(), 3, ["float32"]),
}
