import torch

from onemesh._torch.tensor_bytes import is_dense, memory_of


def test_the_memory_is_the_tensors_own_and_it_can_still_be_resized():
    tensor = torch.zeros(4, dtype=torch.uint8)
    memory_of(tensor[1:3])[:] = b"\x05\x07"
    assert tensor.resize_(100)[:4].tolist() == [0, 5, 7, 0]


def test_strided_and_lazily_conjugated_tensors_are_not_dense():
    tensor = torch.ones(2, 2, dtype=torch.complex64)
    found = [is_dense(each) for each in (tensor, tensor.T, tensor.conj(), tensor.to("meta"))]
    assert found == [True, False, False, False]
