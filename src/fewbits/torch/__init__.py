"""fewbits in torch's own terms. The names in `__all__` are public."""

from fewbits.torch import optim
from fewbits.torch.functional import scaled_dot_product_attention

__all__ = ["optim", "scaled_dot_product_attention"]
