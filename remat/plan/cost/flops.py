"""The FLOPs of matrix products, convolutions and attention, from their shapes. A multiply-add counts as two.

Plans and measurements both count with these, so that they can be compared.
"""

from collections.abc import Sequence
from math import prod

Shape = Sequence[int]
BLOCK_SIDE = 128  # On tensor cores, a thread block computes this many rows and columns of a product's result.


def matmul(left: Shape, right: Shape) -> int:
    """Return the FLOPs of a matrix product. `left` carries any batch dimensions, and either operand may be a vector."""
    return 2 * prod(left) * (right[-1] if len(right) > 1 else 1)


def padding(count: int, result: Shape) -> int:
    """Return the FLOPs that a product computes beyond `count`, since its result is made in whole blocks."""
    if len(result) < 2 or not prod(sides := result[-2:]):
        return 0
    return count * prod(side + -side % BLOCK_SIDE for side in sides) // prod(sides) - count


def grouped_matmul(left: Shape, right: Shape) -> int:
    """Return the FLOPs of a grouped product.

    A 3-D operand has a matrix for each group. A 2-D one is split among the groups, so it counts once.
    """
    return matmul(left[1:] if len(left) > len(right) else left, right)


def convolution(image: Shape, weight: Shape, output: Shape, transposed: bool) -> int:
    """Return the FLOPs of a convolution.

    Every weight is applied once at each position of the output, or of the image if the convolution is transposed.
    """
    batch, _, *positions = image if transposed else output
    return 2 * batch * prod(positions) * prod(weight)


def convolution_backward(image: Shape, weight: Shape, output: Shape, transposed: bool, wanted: Sequence[bool]) -> int:
    """Return the FLOPs of a convolution's backward.

    `wanted` says which of the image's, the weight's and the bias's gradients it computes. The last is only a sum.
    """
    return sum(wanted[:2]) * convolution(image, weight, output, transposed)


def attention(query: Shape, key: Shape, value: Shape) -> int:
    """Return the FLOPs of attention on operands of shape [..., positions, width].

    A causal mask earns no discount, as in torch.utils.flop_counter.
    """
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def attention_backward(query: Shape, key: Shape, value: Shape) -> int:
    """Return the FLOPs of five products: the scores again, and two gradients for each of the forward's two."""
    return 2 * prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])
