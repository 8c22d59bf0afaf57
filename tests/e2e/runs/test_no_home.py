"""A job runs even if its run directory cannot be created."""

import pytest


@pytest.mark.parametrize("home", ["file", "relative"])
def test_an_unusable_home_directory_costs_nothing(lab, home):
    homes = {"file": str(lab.write("file", "")), "relative": "home"}
    job = lab.run("--no-python true", env={"HOME": homes[home], "RANKRUN_STATE_DIR": ""})
    assert [message.split()[0] for message in job.messages] == ["starting"]
