import pytest

from twinrun.shared.config.hosts import host_and_port, slots_by_host
from twinrun.shared.errors import InputError

LONG = "n" * 300


@pytest.mark.parametrize("parse", [slots_by_host, host_and_port])
def test_a_long_host_name_is_refused_as_it_is_read(parse):
    with pytest.raises(InputError, match="is no host name"):
        parse(f"{LONG}:2")
