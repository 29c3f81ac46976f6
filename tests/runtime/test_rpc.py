import threading

import pytest
import torch

from covey.errors import InputError
from covey.runtime import rpc

TABLE = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize(
    "tensor",
    [TABLE.T, TABLE[:1, -1], TABLE[0, 1], TABLE[:0], TABLE > 4, TABLE.bfloat16(), TABLE.short()],
)
def test_a_tensor_arrives_as_it_was_and_can_be_written_to(tensor):
    arrived = rpc.loads(rpc.dumps(tensor))
    torch.testing.assert_close(arrived, tensor, rtol=0, atol=0)
    assert not arrived.zero_().any()
    assert TABLE.sum() == 66


def test_a_view_does_not_bring_what_it_looks_into():
    assert len(rpc.dumps(torch.zeros(100_000)[:4])) < 500


def test_an_explained_error_arrives_bare_and_any_other_with_its_traceback():
    with pytest.raises(InputError) as explained:
        rpc.loads(rpc.dumps(rpc.picklable_error(InputError("no"))))
    assert not hasattr(explained.value, "__notes__")
    with pytest.raises(RuntimeError, match=r"KeyError: <unlocked[\s\S]*In a worker"):
        rpc.loads(rpc.dumps(rpc.picklable_error(KeyError(threading.Lock()))))
