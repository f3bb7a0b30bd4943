"""PyTorch's old and new TF32 settings. They need no GPU to be set, or to raise when read."""

import pytest
import torch
from lightning.fabric.accelerators import cuda

from torch_impl.tf32 import set_tf32, tf32_in_use

BACKENDS = torch.backends
USERS_SETTINGS = {
    "none": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "old": lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
    "new": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "new, for all": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    BACKENDS.cudnn.allow_tf32 = True
    for each in (BACKENDS, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul):
        each.fp32_precision = "none"


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("before", USERS_SETTINGS)
def test_every_way_to_read_the_setting_gives_ours(before, enabled):
    USERS_SETTINGS[before]()
    set_tf32(enabled)
    assert tf32_in_use() == {"matrix products": enabled, "convolutions": enabled}
    assert (BACKENDS.cuda.matmul.allow_tf32, BACKENDS.cudnn.allow_tf32) == (enabled, enabled)
    assert torch.get_float32_matmul_precision() == ("high" if enabled else "highest")


@pytest.mark.parametrize("enabled", [True, False])
def test_a_model_may_change_the_old_settings_afterwards(enabled):
    set_tf32(enabled)
    with BACKENDS.cudnn.flags(enabled=True, allow_tf32=not enabled):
        assert tf32_in_use()["convolutions"] != enabled
    assert tf32_in_use()["convolutions"] == enabled
    BACKENDS.cuda.matmul.allow_tf32 = not enabled
    assert torch.get_float32_matmul_precision() == ("highest" if enabled else "high")


def test_lightning_sets_up_a_gpu_with_tf32_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    check = cuda._check_cuda_matmul_precision.__wrapped__
    BACKENDS.cuda.matmul.fp32_precision = "tf32"
    with pytest.raises(RuntimeError, match="mix of the legacy and new APIs"):
        check(torch.device("cuda"))
    set_tf32(True)
    check(torch.device("cuda"))
