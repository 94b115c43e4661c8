import pytest

from tests.gpu import smi
from tests.support.agent import Agents


@pytest.fixture(scope="session")
def cards():
    """nvidia-smi's view. With no GPU the run ends here, in one line: a skip would look green."""
    try:
        if found := smi.cards():
            return found
        cause = "nvidia-smi lists none"
    except smi.Failed as error:
        cause = error
    pytest.exit(f"these tests need an NVIDIA GPU and its driver, but {cause}", returncode=1)


@pytest.fixture(scope="session")
def agent(cards, tmp_path_factory):
    """The agent on this machine's own driver, under a root of its own."""
    with Agents(tmp_path_factory.mktemp("real")) as made:
        agent = made.start(profile=None, gpus={"interval": 1.0})
        yield agent
        agent.stop()  # gently: killing an NVML client in a call has frozen some drivers


@pytest.fixture(scope="session")
def driver_version(cards):
    (version,) = {card["driver_version"] for card in cards.values()}
    return version
