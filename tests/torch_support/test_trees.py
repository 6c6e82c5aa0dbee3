import collections
import dataclasses

import pytest
import torch
from torch.utils import _pytree

from fp16doctor.torch_support.trees import map_tensors, tensors_in

Point = collections.namedtuple("Point", "x label")


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    label: str


class Boxed:
    def __init__(self, x):
        self.x = x


_pytree.register_pytree_node(Boxed, lambda boxed: ([boxed.x], None), lambda items, _: Boxed(*items))
ONE = torch.ones(1)


@pytest.mark.parametrize(
    "container",
    [(ONE, 1), [[ONE]], {"x": ONE}, Point(ONE, "a"), Sample(ONE, "a"), collections.UserDict(x=ONE), Boxed(ONE)],
    ids=lambda container: type(container).__name__,
)
def test_a_container_is_rebuilt_as_its_own_type_and_the_original_is_untouched(container):
    doubled = map_tensors(lambda tensor: tensor * 2, container)
    assert type(doubled) is type(container)
    assert [tensor.item() for tensor in tensors_in((doubled, container))] == [2, 1]


def test_a_container_in_which_nothing_changes_stays_the_same_object():
    cache = {"seen": []}
    assert map_tensors(lambda tensor: tensor * 2, (ONE, cache))[1] is cache
