import pytest

from moe_lightning.forecast.from_ladder import LadderSettings, open_ladder
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.design.request import read_request
from tests.browser import browser, open_page  # noqa: F401


@pytest.fixture(scope="session")
def study(small_corpus):
    """The MoE of `characters` and its dense twin."""
    request = read_request(read_arguments(["--config=characters", f"--data.source={small_corpus}"]))
    return open_ladder(request, LadderSettings())[0].study
