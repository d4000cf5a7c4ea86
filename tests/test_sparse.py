"""Sparse and jagged tensors, with no fallback."""

import pytest
import torch
from parity import assert_matches_cpu

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
PRODUCTS = {
    "matmul": lambda a, x: a @ x,
    "sparse.mm": torch.sparse.mm,
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x[:1].expand(4, 3), a, x, beta=2, alpha=3),
    "from the right": lambda a, x: x[:4].t() @ a,
    "vector": lambda a, x: a @ x[:, 0],
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients(name, layout):
    matrix = torch.randn(4, 5) * (torch.rand(4, 5) < 0.5) * torch.tensor([[0], [1], [1], [0]])

    def product(x):
        a = matrix.to_sparse(layout=layout).to(x.device).requires_grad_(name != "vector")
        y = PRODUCTS[name](a, x.requires_grad_())
        y.square().sum().backward()
        return y, x.grad, None if a.grad is None else a.grad.cpu().to_dense()

    assert_matches_cpu(product, torch.randn(5, 3))


def test_repeated_coordinates_add_up_and_no_elements_give_zeros():
    def products(places, values, x):
        pairs = (places, values), (places[:, :0], values[:0])
        return [torch.sparse_coo_tensor(*pair, (2, 2)) @ x for pair in pairs]

    assert_matches_cpu(
        products, torch.tensor([[0, 0, 1], [1, 1, 0]]), torch.randn(3), torch.randn(2, 2)
    )


def test_sparse_adam_maximises():
    def train(weight):
        optimizer = torch.optim.SparseAdam([weight.requires_grad_()], maximize=True)
        rows = torch.tensor([1, 1, 3], device=weight.device)
        torch.nn.functional.embedding(rows, weight, sparse=True).square().sum().backward()
        optimizer.step()

    assert_matches_cpu(train, torch.randn(4, 2))


@pytest.mark.parametrize("padding", [torch.tpu.Padding.OFF, torch.tpu.Padding.FORCE])
def test_jagged_tensors_are_reduced_and_padded(padding):
    def reduce(values, offsets):
        x = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=7)
        return x.softmax(1).values(), x.detach().sum(1), x.to_padded_tensor(-1.0)

    with torch.tpu.padding(padding):
        assert_matches_cpu(reduce, torch.randn(9, 4), torch.tensor([0, 2, 2, 9, 9]), gradients=True)
