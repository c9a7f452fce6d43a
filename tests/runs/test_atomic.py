import errno

import pytest

from moe_lightning.errors import describe_os_error
from moe_lightning.runs.atomic import new_folder, replacing


@pytest.mark.parametrize("writing", [new_folder, replacing])
def test_a_failed_write_keeps_its_cause(writing, tmp_path):
    def message(error):
        with pytest.raises(OSError) as raised, writing(tmp_path / "out"):
            raise error
        return describe_os_error(raised.value)

    assert message(OSError("no file named model.safetensors")) == "no file named model.safetensors"
    assert message(OSError(errno.ENOSPC, "No space left")) == f"{tmp_path / 'out'}: No space left"
